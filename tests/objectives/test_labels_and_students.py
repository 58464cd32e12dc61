"""Class-conditional training, `train.init_from` and distillation, through the trainer."""

import json

import numpy as np
import pytest
from chain import transition_divergence
from numpy.testing import assert_array_equal
from support import CHAIN, REFERENCE, tokens_of

import langflow_jax
from langflow_jax.data import DataConfig, open_corpus
from langflow_jax.errors import UserError

QUIET = {"eval.every": 0, "eval.tokens": 0, "eval.samples": 0}
TINY = {"model.width": 32, "model.blocks": 1, "model.heads": 2, "optimizer.muon_rate": 0.0}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Documents of a, b and c, in which the class makes a or b the likeliest."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("labels") / "texts.jsonl"
    odds = {"ay": [0.5, 0.2, 0.3], "bee": [0.2, 0.5, 0.3]}
    records = [
        {"text": "".join(rng.choice(list("abc"), 200, p=odds[label])), "kind": label}
        for label in ["bee", "ay"] * 100
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_each_row_has_its_documents_label(labelled):
    corpus = open_corpus(DataConfig(str(labelled), label="kind", length=128))
    indices = np.arange(len(corpus.train))
    tokens, _ = corpus.train.read(indices)
    assert corpus.classes == ("ay", "bee")
    assert_array_equal(corpus.train.labels(indices), (tokens == 98).sum(1) > (tokens == 97).sum(1))
    with pytest.raises(UserError, match=r"texts.jsonl, line 1.*'author'"):
        open_corpus(DataConfig(str(labelled), label="author"))


@pytest.mark.parametrize(
    "name", ["langflow_plus", *(pytest.param(x, marks=pytest.mark.slow) for x in ("duo", "ar"))]
)
def test_guidance_strengthens_the_class(name, labelled, tmp_path):
    data = {"data.path": str(labelled), "data.label": "kind", "data.length": 16, "train.steps": 300}
    langflow_jax.train(f"quickstart:{name}", tmp_path, QUIET | TINY | data)
    model = langflow_jax.load(tmp_path)

    def lead(**options):
        rows = tokens_of(model.sample(128, steps=32, **options))
        a, b = (rows == 97).sum(), (rows == 98).sum()
        return (a - b) / (a + b)

    assert lead(label="bee") < -0.1
    assert lead(label="bee", guidance=3.0) < lead(label="bee") - 0.1
    with pytest.raises(UserError, match="one of ay, bee"):
        model.sample(label="sea")


@pytest.mark.parametrize("name", ["bd3lm", pytest.param("duo", marks=pytest.mark.slow)])
def test_a_run_starts_from_a_published_checkpoint(name, tmp_path):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).integers(10, size=(600, 8)))
    settings = QUIET | {"data.path": f"{tmp_path}/rows.npy"}
    settings |= {"train.init_from": str(REFERENCE / "mdlm_tiny"), "train.steps": 1}
    settings |= {"train.batch_size": 4, "model.width": 32, "model.heads": 4}
    settings |= {"model.condition_width": 16}
    with pytest.raises(UserError, match=r"has model\.blocks=2"):
        langflow_jax.train(f"text8:{name}", tmp_path / "run", settings)
    langflow_jax.train(f"text8:{name}", tmp_path / "run", settings | {"model.blocks": 2})
    ours = langflow_jax.load(tmp_path / "run").checkpoint.weights
    for key, theirs in langflow_jax.load(REFERENCE / "mdlm_tiny").checkpoint.weights.items():
        np.testing.assert_allclose(ours[key], theirs[: len(ours[key])], atol=1e-5)


@pytest.mark.slow
def test_a_student_beats_its_teacher_at_its_own_calls(tmp_path):
    settings = {"data.path": str(CHAIN / "train_rows.npy"), "train.batch_size": 16}
    settings |= {"train.steps": 300, "optimizer.rate": 1e-3, "optimizer.warmup_steps": 10}
    langflow_jax.distill(CHAIN, tmp_path, 2, QUIET | settings | {"method.teacher_calls": 16})
    student, teacher = langflow_jax.load(tmp_path), langflow_jax.load(CHAIN)
    ours, theirs = tokens_of(student.sample(1024)), tokens_of(teacher.sample(1024, steps=2))
    assert transition_divergence(ours) < 0.9 * transition_divergence(theirs)
    assert_array_equal(
        student.checkpoint.weights["embedding"], teacher.checkpoint.weights["embedding"]
    )
    with pytest.raises(UserError, match="only samples"):
        student.score(ours)


@pytest.mark.slow
def test_duos_teacher_copies_the_student_each_round(tmp_path):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).integers(11, size=(600, 8)))
    settings = QUIET | {"data.path": f"{tmp_path}/rows.npy", "train.batch_size": 4}
    settings |= {"method.round_steps": 3, "method.first_gap": 0.2, "train.keep_every": 1}
    langflow_jax.distill(REFERENCE / "duo_tiny", tmp_path / "run", 4, settings | {"train.steps": 4})
    runs = {n: langflow_jax.load(tmp_path / "run", step=n, averaged=False) for n in (3, 4)}
    third, fourth = (runs[n].checkpoint.weights for n in (3, 4))
    original = langflow_jax.load(REFERENCE / "duo_tiny").checkpoint.weights
    assert_array_equal(third["teacher.output_weight"], original["output.weight"])
    assert_array_equal(fourth["teacher.output_weight"], third["output.weight"])
    assert (third["output.weight"] != original["output.weight"]).any()
    with pytest.raises(UserError, match="only langflow"):
        langflow_jax.distill(REFERENCE / "mdlm_tiny", tmp_path / "other")
