"""The page and its tables."""

import csv
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import langflow_jax
from langflow_jax.data import get_tokenizer
from langflow_jax.report import denoising, subjects, tables
from langflow_jax.report.charts import Charts

HOSTILE = "=1+1 </pre><script>document.title='ran'</script><img src=x> $x^$"
NAME = "@<b>|run"


@pytest.fixture(scope="module")
def report(trained, scorer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    run = shutil.copytree(trained, folder / NAME)
    langflow_jax.evaluate(run, step="all", estimator="sde", steps=2, rows=4)
    langflow_jax.evaluate(run, metrics="generation", scorer=scorer, num=4, calls=[2, 3])
    (samples := folder / "theirs.txt").write_text(f"{HOSTILE}\nplain text\n")
    langflow_jax.evaluate(samples=samples, scorer=scorer)
    return langflow_jax.write_report([run, samples], folder / "out" / "report.html", calls=3)


def test_the_page_has_every_part_and_needs_nothing_else(report):
    page = report[0].read_text()
    for title in ("Training loss", "Held-out likelihood", "Cross-entropy against noise",
                  "Its derivative", "Gen. PPL against entropy", "Gen. PPL against calls",
                  "Likelihood of each checkpoint", "Denoising"):  # fmt: skip
        assert f">{title}</h" in page
    assert not re.search(r'https?:|href="[^#]|url\([^#]', page)


def test_users_text_stays_text(report):
    page, markdown, table = (file.read_text() for file in report)
    assert not re.search("<(script|img)|@<b>", page + markdown)
    assert HOSTILE in html.unescape(page)
    assert r"| @&lt;b>\|run |" in markdown
    rows = list(csv.DictReader(table.splitlines()))
    assert {row["model"] for row in rows} == {f"'{NAME}", "theirs.txt", "real text"}
    assert f"'{HOSTILE}" in [row["sample"] for row in rows]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser(report, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    words = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    browser = subprocess.run(["chromium", *words, report[0]], capture_output=True, timeout=120)
    dom = browser.stdout.decode()
    assert html.escape(HOSTILE, quote=False) in dom
    assert "<script" not in dom
    assert dom.count("</svg>") == dom.count("</figure>") == 8


def test_protocols_are_kept_apart_and_kinds_are_marked():
    base = {"metric": "likelihood", "model": "m", "data": "d", "split": "all", "data_id": "a"}
    base |= {"tokenizer": "bytes", "length": 8, "rows": 4, "ppl": 3.0, "seed": 0, "steps": 8}
    base |= {"kind": "bound", "estimator": "ode", "self_conditioning": True, "nll": 2.0}
    base |= {"tokens": 32, "packing": "wrapped"}
    changes = [{"kind": "not_a_bound", "nll": 1.0}, {}, {"kind": "exact", "nll": 1.5}]
    changes += [{"data_id": "b"}, {"rows": 5}, {"during_training": True}]
    changes += [{"sampled_from": 9}, {"sampled_from": 9, "seed": 1}]
    first, *others = tables.compare([base | change for change in changes])
    assert [len(table.entries) for table in others] == [1] * 5
    assert [(row[1], row[3]) for row in first.grid[1:]] == [
        ("exact", "3.00"),
        ("upper bound", "≤ 3.00"),
        ("NOT A BOUND", "3.00 (no bound)"),
    ]


def figure(**changes):
    entry = {"metric": "likelihood", "model": "m", "data": "d", "split": "all", "data_id": "a"}
    entry |= {"tokenizer": "bytes", "length": 64, "rows": 10, "tokens": 640, "packing": "wrapped"}
    entry |= {"kind": "bound", "estimator": "ode", "self_conditioning": True, "steps": 8, "seed": 0}
    return entry | {"nll": 2.0, "stderr": 0.1, "ppl": np.exp(2.0)} | changes


def test_figures_that_share_a_table_share_a_denominator():
    left_to_right = figure(model="ar", objective="ar", kind="exact", tokens=630, nll=2.02)
    (table,) = tables.compare([figure(), left_to_right])
    first, second = csv.DictReader(tables.to_csv([table]).splitlines())
    assert (first["model"], first["tokens"], second["tokens"]) == ("ar", "640", "640")
    assert float(first["nll"]) * 640 == pytest.approx(2.02 * 630)
    assert float(first["ppl"]) == pytest.approx(np.exp(float(first["nll"])))
    # Without BOS the totals are of different text.
    assert (
        len(tables.compare([x | {"packing": "unwrapped"} for x in (figure(), left_to_right)])) == 2
    )


def test_a_warning_goes_with_its_figure_even_one_recorded_without_it():
    doubtful = figure(nll=1.0, half_steps={"steps": 4, "change": -0.8, "stderr": 0.01})
    found = tables.compare([doubtful, figure(overlap=0.5, unknown_tokens=7)])
    leaky, unconverged = found[0].grid[1:]
    assert "upper bound" not in unconverged
    assert "may be no bound" in unconverged[-1]
    assert "50% of this text overlaps" in leaky[-1]
    assert all(
        "7 of the 640 tokens" in write(found) for write in (tables.to_csv, tables.to_markdown)
    )


def test_both_seeds_are_named(run, tmp_path):
    record = json.loads((run / "run.json").read_text())
    record["config"]["seed"] = 7
    (run / "run.json").write_text(json.dumps(record))
    langflow_jax.evaluate(run, estimator="sde", steps=2, rows=4, seed=3)
    markdown = langflow_jax.write_report(run, tmp_path / "r.html", calls=0)[1].read_text()
    assert "| Training seed | Evaluation seed |" in markdown
    assert "| 7 | 3 |" in markdown


def test_the_drawn_gumbel_is_the_models_and_its_derivative_is_its_slope(trained):
    curve, slope = (chart.series[1] for chart in Charts(subjects.gather([trained])).schedules())
    model = langflow_jax.load(trained, averaged=False)
    gumbel = model.spec.bind(model.checkpoint.weights).schedule
    np.testing.assert_allclose(curve.y, gumbel(np.array(curve.x)), atol=1e-4)
    np.testing.assert_allclose(slope.y, np.gradient(curve.y, curve.x), atol=0.05)


def test_frames_mark_what_is_still_to_change():
    trace = np.array([[256, -1, 98, -1], [256, 97, 10, 99]])
    first, last = denoising.lay_out(trace, get_tokenizer("bytes"))
    assert first.stretches == [("¶", "final"), ("·", "open"), ("b", "guess"), ("·", "open")]
    assert last == ("sample", [("¶a⏎c", "final")])


def test_only_an_earlier_report_is_replaced(command, refusal, run, tmp_path):
    (run / "metrics.jsonl").unlink()
    words = ("report", run, "--calls", 0, "--out", tmp_path / "notes.html")
    assert command(*words) == command(*words)
    (tmp_path / "notes.md").write_text("my notes")
    assert "not an earlier report" in refusal(*words)
    assert (tmp_path / "notes.md").read_text() == "my notes"


def test_mistakes(refusal, run, tmp_path):
    assert "evaluate it first" in refusal("report", tmp_path, "--out", tmp_path / "r.html")
    assert "End it in .html" in refusal("report", run, "--out", tmp_path / "r.md")
    (run / "evaluations").mkdir()
    (run / "evaluations" / "new.json").write_text(json.dumps({"format_version": 99}))
    assert "format version 99" in refusal("report", run, "--out", tmp_path / "r.html")
