"""`eval`, as a user runs it."""

import dataclasses
import json
import math
import re
import shutil

import numpy as np
import pytest
from support import CHAIN, random_model

import langflow_jax
from langflow_jax.data import ZERO_SHOT, open_evaluation
from langflow_jax.data.recipes import RECIPES
from langflow_jax.data.tokenizer import Bytes
from langflow_jax.errors import UserError
from langflow_jax.evaluation import evaluate, journal, results
from langflow_jax.evaluation.generation import entropy
from langflow_jax.io.workdir import Workdir
from langflow_jax.sampling import generate

QUICK = ("--estimator", "sde", "--steps", 2, "--rows", 4)


def test_a_figure_carries_its_kind_errors_and_protocol(command, run):
    figure = command("eval", "--checkpoint", run, *QUICK, "--json")
    assert (figure["kind"], figure["rows"], figure["tokens"]) == ("bound", 4, 128)
    assert figure["ppl"] == pytest.approx(math.exp(figure["nll"]))
    assert min(figure["stderr"], figure["mc_stderr"], figure["bits_per_byte"]) > 0
    stated = {"tokenizer": "bytes", "packing": "wrapped", "estimator": "sde", "steps": 2}
    assert figure["protocol"].items() >= (stated | {"seed": 0, "weights": "averaged"}).items()
    text = command("eval", "--checkpoint", run, *QUICK)
    assert f"{figure['nll']:.4f} ± {figure['stderr']:.4f}" in text
    assert "upper bound" in text
    assert results.recorded(str(run)) == [{"format_version": 1} | figure]


def test_zero_shot_from_local_copies(command, refusal, capsys, run, corpus, tmp_path):
    lines = corpus.read_text().splitlines()
    for number, name in enumerate(ZERO_SHOT):
        recipe, folder = RECIPES[name], tmp_path / "sets" / name.removesuffix("_zero_shot")
        folder.mkdir(parents=True)
        records = (json.dumps({recipe.field: line}) for line in lines[number : number + 9])
        (folder / f"{recipe.evaluation}.jsonl").write_text("\n".join(records))
    words = ("eval", "--checkpoint", run, "--data", f"zero-shot:{tmp_path / 'sets'}", *QUICK)
    figures = command(*words, "--json")["results"]
    assert tuple(figure["protocol"]["data"] for figure in figures) == ZERO_SHOT
    assert not any(figure["protocol"]["separator"] for figure in figures)
    assert len({figure["nll"] for figure in figures}) == 7
    assert f"{figures[-1]['nll']:.4f}" in re.search("^arxiv .*", command(*words), re.M)[0]
    command("report", run, "--out", tmp_path / "r.html", "--calls", 0)
    summary = (tmp_path / "r.md").read_text().split("## ")[1]
    assert all(f"≤ {figure['ppl']:,.2f}" in summary for figure in figures)

    shutil.rmtree(tmp_path / "sets/lambada")
    with pytest.raises(SystemExit, match="2"):
        command(*words, "--json")
    out, err = capsys.readouterr()
    assert json.loads(out) == {"results": figures[:3] + figures[4:], "missing": ["lambada"]}
    assert "no folder lambada" in err
    assert "no figure for lambada" in err
    # A set that is asked for by name is not passed over, and neither are all seven.
    assert "no figure" not in refusal(*words, "--data", f"lambada:{tmp_path / 'sets'}")
    assert "does not exist" in refusal(*words[:4], f"zero-shot:{tmp_path / 'gone'}")


def test_sweeps_judge_the_samples_that_sample_gives(command, run, scorer):
    words = ("--metrics", "generation", "--scorer", scorer, "--num", 4, "--json")
    figures = command("eval", "--checkpoint", run, "--step", "all", "--calls", "2,3", *words)
    protocols = [figure["protocol"] for figure in figures["results"]]
    assert [(p["step"], p["calls"]) for p in protocols] == [(2, 2), (2, 3), (4, 2), (4, 3)]
    samples, figure = langflow_jax.load(run, step=2).sample(4, steps=3), figures["results"][1]
    assert figure["entropy"] == np.mean([entropy(np.array(x.tokens)) for x in samples])
    assert figure["real"]["samples"] == 4
    assert figure["real"]["entropy"] < math.log(21)  # The corpus has 19 letters, a space and EOS.

    both = command("eval", "--checkpoint", run, "--calls", 3, *QUICK, *words[2:], "--metrics",
                   "likelihood,generation")  # fmt: skip
    assert both["gen_ppl"] == figures["results"][3]["gen_ppl"]
    assert both["protocol"]["steps"] == 2
    assert both["generation_protocol"]["calls"] == 3


def test_real_rows_given_as_samples_score_as_the_real_text(command, run, scorer, tmp_path):
    model = langflow_jax.load(run)
    tokens, _ = model.rows().read(np.arange(len(model.rows())))
    file = tmp_path / "samples.jsonl"
    file.write_text("".join(json.dumps({"text": model.tokenizer.decode(x)}) + "\n" for x in tokens))
    alone = command("eval", "--samples", file, "--scorer", scorer, "--json")
    beside = command("eval", "--samples", file, "--scorer", scorer, "--checkpoint", run, "--json")
    assert alone["real"] is None
    for name in ("gen_ppl", "entropy", "repetition"):
        assert alone[name] == beside[name] == beside["real"][name]
    assert len(results.recorded(str(file))) == 2
    file.write_text('{"text": "other samples"}')
    assert not results.recorded(str(file))


def test_samples_are_not_silently_set_beside_other_rows(run, scorer, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(evaluate.log, "warning", warnings.append)
    (file := tmp_path / "samples.txt").write_text("tide " * 10)
    langflow_jax.evaluate(run, samples=file, scorer=scorer)
    assert "50 tokens and the real rows 32" in warnings[0]
    shutil.rmtree(run / "tokenizer")  # as in a run on a .npy, whose ids the scorer cannot read
    assert langflow_jax.evaluate(run, samples=file, scorer=scorer)[0]["real"] is None


def test_bits_per_byte_count_only_the_scored_text(tmp_path):
    (file := tmp_path / "text.txt").write_text("lamp" * 4)
    rows = open_evaluation(str(file), Bytes(), 4, 257, packing="unwrapped")
    (model := random_model("ar", 257, 4)).tokenizer = Bytes()
    figure = model.score(rows)
    assert figure.bits_per_byte == pytest.approx(figure.nll / math.log(2))


def test_recorded_figures_never_pass_to_another_model(command, run):
    command("eval", "--checkpoint", run, *QUICK)
    for checkpoint in (run / "checkpoints").iterdir():
        shutil.rmtree(checkpoint)
    with pytest.raises(UserError, match="different run: seed"):
        langflow_jax.train(dataclasses.replace(Workdir(run).config(), seed=1), run)


def test_texts_are_scored_in_windows_whatever_their_company(command, run, tmp_path):
    (file := tmp_path / "texts.txt").write_text("tide\n\n" + "é" * 35 + "\n")
    words = ("eval", "--checkpoint", run, *QUICK, "--json")
    alone, together = command(*words, "--text", "tide"), command(*words, "--texts", file)
    assert [text["tokens"] for text in together["texts"]] == [6, 32 + 32 + 12]
    assert together["texts"][0]["nll"] == pytest.approx(alone["nll"], rel=1e-4)
    assert together["bits_per_byte"] == pytest.approx(together["nll"] * 82 / 74 / math.log(2))
    assert command(*words[:-1], "--text", "tide").split()[-2:] == ["6", "tide"]


def test_a_run_that_cannot_be_written_is_still_evaluated_and_reported(command, run):
    (run / "evaluations").touch()  # Permissions would not stop root.
    figure = command("eval", "--checkpoint", run, *QUICK, "--json")
    assert [x["nll"] for x in results.recorded(str(run))] == [figure["nll"]]


def test_a_model_without_a_tokenizer_gets_diversity_and_its_folder_is_untouched(tmp_path):
    before = sorted(CHAIN.iterdir())
    options = {"metrics": "generation", "scorer": "none", "num": 2, "calls": 2}
    options["sampling"] = {"temperature": 0.5}
    (figure,) = langflow_jax.evaluate(CHAIN, data=CHAIN / "rows.npy", out=tmp_path, **options)
    assert figure["gen_ppl"] is None
    assert figure["protocol"]["options"] == {"temperature": 0.5}
    assert 0 < figure["real"]["entropy"] < math.log(16)
    assert [x["entropy"] for x in results.recorded(str(tmp_path))] == [figure["entropy"]]
    assert sorted(CHAIN.iterdir()) == before


def test_samples_are_not_drawn_again_after_an_interruption(monkeypatch):
    options = {"metrics": "generation", "scorer": "none", "num": 2, "calls": 2}
    options["sampling"] = {"temperature": 0.5}
    with pytest.raises(KeyboardInterrupt), journal.until_finished():
        expected = langflow_jax.evaluate(CHAIN, **options)
        raise KeyboardInterrupt
    monkeypatch.setattr(generate, "sample_batch", lambda *_: pytest.fail("drew again"))
    assert langflow_jax.evaluate(CHAIN, **options) == expected


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "Give --checkpoint"),
        ("--checkpoint RUN --metrics bleu", "Unknown metric"),
        ("--checkpoint RUN --steps 4,0", "--steps must be positive"),
        ("--checkpoint RUN --step 2,3", "no checkpoint at step 3"),
        ("--checkpoint RUN --calls 8", "--calls has no effect"),
        ("--checkpoint RUN --no-separator", "without --data"),
        ("--checkpoint RUN --estimator guess", "no estimator"),
        ("--checkpoint RUN --metrics generation --estimator sde", "--estimator has no effect"),
        ("--checkpoint RUN --text= ", "Text 1 is empty"),
        ("--checkpoint RUN --text a --data b", "--data has no effect"),
        ("--checkpoint RUN --seed 1 --seed 2", "--seed is given more than once"),
        ("--checkpoint RUN --no-self-conditioning", "no effect on a model without"),
        ("--checkpoint RUN --data TEXT --field body", "--field has no effect"),
        ("--checkpoint RUN --texts TEXT --field body", "--field has no effect"),
        ("--checkpoint CHAIN --data ROWS --packing wrapped", "--packing has no effect"),
        ("--checkpoint RUN --steps 1000000000", "over the limit of 100,000"),
        ("--checkpoint RUN --metrics generation --num 1000000000", "over the limit"),
        ("--checkpoint CHAIN", "Name the data"),
        ("--checkpoint CHAIN --metrics generation", "no tokenizer"),
        ("--checkpoint https://example.invalid/model", "give its local path"),
        ("--samples missing.txt", "does not exist"),
    ],
)
def test_mistakes(refusal, trained, corpus, words, cause):
    places = {"RUN": trained, "CHAIN": CHAIN, "TEXT": corpus, "ROWS": CHAIN / "rows.npy"}
    assert cause in refusal("eval", *(places.get(word, word) for word in words.split()))
