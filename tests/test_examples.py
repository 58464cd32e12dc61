"""The notebook, and then the commands on the run that it leaves, all at a tiny size."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import langflow_jax
from langflow_jax.cli.main import main

ROOT = Path(__file__).parents[1]
QUICK = {"train.steps": 300, "eval.tokens": 0, "eval.samples": 0}
TINY = {"model.width": 16, "model.blocks": 1, "model.heads": 2, "optimizer.muon_rate": 0}


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """The notebook's variables."""
    cells = json.loads((ROOT / "examples/steering.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    folder, train, distill = tmp_path_factory.mktemp("nb"), langflow_jax.train, langflow_jax.distill
    variables = {"run": str(folder / "runs/steering")}
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(langflow_jax, "train", lambda *x: train(*x[:-1], x[-1] | QUICK | TINY))
        patch.setattr(
            langflow_jax, "distill", lambda *x: distill(*x[:-1], x[-1] | QUICK | {"train.steps": 5})
        )
        exec("\n".join(cell for cell in code if not cell.startswith("%")), variables)
    return variables


@pytest.mark.slow
def test_the_notebook(notebook):
    assert notebook["continued"][0].text.startswith("Return the")
    assert bytes(notebook["filled"][0].tokens[20:28]) == b" of the "
    assert notebook["decoded"].text == notebook["sentence"]
    assert notebook["model"].decode(-notebook["latent"]).text != notebook["sentence"]
    assert notebook["student"].spec.objective.student_calls == 4


def lines(capsys, *arguments):
    main(arguments)
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.slow
def test_sample_and_edit_commands(notebook, capsys):
    source, model = ("--checkpoint", notebook["run"], "--json"), notebook["model"]
    samples = lines(capsys, "sample", *source, "--num=2", "--steps=12", "--prompt=Return the")
    assert samples == [vars(sample) for sample in notebook["continued"]]
    (braces, _) = lines(
        capsys, "sample", *source, "--num=2", "--steps=12", "--infill={{a}}{2}{{3}}"
    )
    assert bytes(braces["tokens"][1:4] + braces["tokens"][6:9]) == b"{a}{3}"
    rewritten = lines(
        capsys, "edit", *source, "--text", notebook["sentence"], "--strength=0.2", "--num=2"
    )
    assert rewritten == [vars(sample) for sample in model.rewrite(notebook["sentence"], 0.2, 2)]


@pytest.mark.slow
def test_stopping_cuts_at_the_end_of_text(notebook):
    model, eos = notebook["model"], notebook["model"].tokenizer.eos_id
    whole, cut = (model.sample(16, steps=4, stop=stop) for stop in (False, True))
    assert [x.tokens for x in cut] == [x.tokens[: [*x.tokens, eos].index(eos, 1)] for x in whole]
    assert whole != cut


def test_bench_reports_each_kind_of_work(capsys):
    small = [f"--config.{key}={value}" for key, value in TINY.items()]
    (result,) = lines(capsys, "bench", "--config=quickstart:ar", "--seconds=0", "--json", *small)
    assert [timing["work"] for timing in result["timings"]] == [
        "training",
        "sampling",
        "likelihood",
    ]
    assert all(x["tokens_per_second"] > 0 and x["peak_bytes"] > 0 for x in result["timings"])


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from langflow_jax.cli.main import build_parser as b; b(); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "argparse" in modules
    assert not {"jax", "numpy", "matplotlib"} & set(modules)
