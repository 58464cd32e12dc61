"""A model of pairs from the command line: training, responses, their likelihood and accuracy."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import every_objective, full, module, random_model

import langflow_jax
from langflow_jax.data import get_tokenizer, open_evaluation
from langflow_jax.errors import UserError
from langflow_jax.evaluation import accuracy, texts
from langflow_jax.tasks import Task

TINY = {
    "data.tokenizer": "chars",
    "data.length": 12,
    "model.width": 32,
    "model.blocks": 1,
    "model.heads": 2,
    "model.condition_width": 8,
    "train.batch_size": 32,
    "eval.tokens": 120,
    "eval.sample_steps": 8,
}


def copies(path, words):
    """The response is the prompt's first letter, as often as the prompt is long."""
    path.write_text("".join(json.dumps({"q": x, "a": x[0] * len(x)}) + "\n" for x in words))
    return str(path)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    words = ["".join(x) for n in (2, 3, 4) for x in itertools.product("abcde", repeat=n)]
    path = copies(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", words)
    return TINY | {"data.path": path, "data.prompt": "q", "data.field": "a"}


@pytest.fixture(scope="module")
def answering(tmp_path_factory, settings):
    path = tmp_path_factory.mktemp("answering") / "run"
    record = langflow_jax.train("quickstart:ar", path, settings | {"train.steps": 300})
    assert record["heldout/accuracy"] > 0.9
    return path


@pytest.mark.slow
def test_each_record_gets_its_responses_in_order(answering, command, tmp_path):
    file = copies(tmp_path / "own.jsonl", ["ab", "edca", "cbe"])
    out = command(
        "sample", "--checkpoint", answering, "--prompts", file, "--num=2", "--temperature=0"
    )
    assert out.split() == ["aa", "aa", "eeee", "eeee", "ccc", "ccc"]
    (tmp_path / "one.csv").write_text("id,Prompt\n1,dab\n")
    line = command("sample", "--checkpoint", answering, "--prompts", tmp_path / "one.csv", "--json")
    assert (line["response"], line["text"], len(line["tokens"])) == (
        "ddd",
        "dab<|endoftext|>ddd",
        12,
    )


@pytest.mark.slow
def test_accuracy_counts_exact_matches_and_reaches_the_report(answering, command, tmp_path):
    file = tmp_path / "own.jsonl"
    answers = {"ab": "aa", "edca": "eeee", "cbe": "cc", "bad": "bbb", "abcdeabcde": "aaaaaaaaaa"}
    file.write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in answers.items()))
    words = ["eval", "--checkpoint", answering, "--data", file, "--temperature=0", "--metrics"]
    result = command(*words, "accuracy,likelihood", "--json")
    assert (result["accuracy"], result["accuracy_stderr"], result["rows"]) == (0.75, 0.25, 4)
    assert (result["tokens"], result["kind"]) == (2 + 4 + 2 + 3 + 4, "exact")
    assert result["response_nll"] == pytest.approx(result["nll"] * 15 / 4)
    assert "1 pairs do not fit" in " ".join(result["warnings"]) and result["overlap"] > 0
    assert "0.750 ± 0.250" in command(*words, "accuracy")
    command("report", answering, "--out", tmp_path / "report.html")
    assert "0.750 ± 0.250" in (tmp_path / "report.md").read_text()
    page = (tmp_path / "report.html").read_text()
    assert "Accuracy against calls" in page and "Held-out accuracy" in page


@pytest.mark.slow
def test_a_responses_likelihood_is_that_of_its_tokens_and_its_end(answering, tmp_path):
    langflow_jax.load(answering).export(tmp_path / "model")
    model = langflow_jax.load(tmp_path / "model")
    result = model.score(["aa", "aaa", ""], prompts="ab")
    assert [x["tokens"] for x in result.texts] == [3, 4, 1]
    end, a, b = model.tokenizer.eos_id, *model.tokenizer.encode(["ab"])[0]
    row = np.array([[end, a, b, end, a, a, *[end] * 6]])
    (network := module(model)).mark(np.arange(12)[None] < 4)
    log_p = jax.nn.log_softmax(full(network.next_tokens(row)))[0]
    assert_allclose(result.row_nats[0], -log_p[[3, 4, 5], [a, a, end]].sum(), atol=1e-5)
    assert result.row_nats[0] < 0.2 and result.row_nats[1:].min() > 2
    assert model.sample(1, prompt="ab", temperature=0)[0].response == "aa"


@pytest.mark.slow
def test_what_pairs_cannot_do_is_refused(answering, trained, refusal, tmp_path):
    file = copies(tmp_path / "own.jsonl", ["ab"])
    assert "--metrics accuracy" in refusal(
        "eval", "--checkpoint", answering, "--metrics=generation"
    )
    assert "needs pairs" in refusal("eval", "--checkpoint", trained, "--metrics=accuracy")
    assert "trained on plain text" in refusal(
        "eval", "--checkpoint", trained, "--data", file, "--prompt=q", "--field=a"
    )
    assert "no field 'prompt'" in refusal("sample", "--checkpoint", trained, "--prompts", file)
    with pytest.raises(UserError, match="Response 2: With its prompt it takes 13"):
        langflow_jax.load(answering).score(["a", "a" * 9], prompts="ab")
    assert "trained to answer prompts" in langflow_jax.load(answering).score("ab").warnings[0]


@pytest.mark.slow
def test_a_model_of_pairs_starts_one_of_plain_text(settings, tmp_path):
    pairs = settings | {"data.tokenizer": "bytes"}
    model = langflow_jax.create("quickstart:langflow", pairs | {"method.logit_term": False})
    with pytest.raises(UserError, match=r"no data\.prompt"):
        model.export(tmp_path / "authors", "authors")
    model.export(tmp_path / "ours")
    plain = pairs | {
        "data.prompt": "",
        "data.field": "q",
        "train.init_from": str(tmp_path / "ours"),
    }
    weights = langflow_jax.create("quickstart:langflow", plain).checkpoint.weights
    assert (weights["embedding"] == model.checkpoint.weights["embedding"]).all()
    assert model.checkpoint.weights.keys() - weights.keys() == {"clean_flag"}


@pytest.mark.parametrize("packing", ["pairs", "chat"])
def test_a_checker_gets_the_tasks_own_prompt(packing, monkeypatch):
    tokenizer = get_tokenizer("google-bert/bert-base-uncased")
    rows = open_evaluation(
        "task:countdown:numbers=2,test=40", tokenizer, 32, 30522, {"packing": packing}
    )
    swapped = rows.read(np.arange(40))[0]
    for row, start in zip(swapped, rows.responses(np.arange(40))[:, 0], strict=True):
        row[[start, start + 2]] = row[[start + 2, start]]
    monkeypatch.setattr(accuracy.generate, "samples", lambda *_: [swapped])
    drawn = [x for _, x in accuracy.task_of(rows).pairs("test")]
    commuting = np.mean(["+" in x or "*" in x for x in drawn])
    assert 0 < accuracy.measure(None, rows, tokenizer, None)["accuracy"] == commuting < 1


def test_a_masked_model_is_not_shown_that_a_continuation_ends_the_row():
    model = random_model("mdlm")
    log_p = jax.nn.log_softmax(
        full(module(model).predict(np.array([[1, 2, 5, 5, 5, 5]]), np.zeros(1)))
    )
    result = model.score([[0], [3]], prompts=[[1, 2]] * 2, steps=1)
    assert_allclose(result.row_nats, -log_p[0, 2, [0, 3]], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x.values[0] for x in every_objective()])
def test_every_objective_learns_to_answer_and_to_stop(name, settings, tmp_path):
    steps = {"train.steps": 900, "eval.sample_steps": 32}
    # One block cannot count without the mix, which the quick start gives every other such model.
    steps |= {"model.mix": True} if name == "langflow" else {}
    record = langflow_jax.train(f"quickstart:{name}", tmp_path, settings | steps)
    assert record["heldout/accuracy"] > 0.8, record["samples"]
    nats = langflow_jax.load(tmp_path).score(["aaa", "bbb", "aa"], prompts="abc").row_nats
    assert nats.argmin() == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["langflow_plus", "duo"])
def test_a_student_still_answers(name, settings, tmp_path):
    langflow_jax.train(f"quickstart:{name}", tmp_path / "a", settings | {"train.steps": 900})
    record = langflow_jax.distill(tmp_path / "a", tmp_path / "b", 4, {"train.steps": 100})
    assert record["heldout/accuracy"] > 0.8, record["samples"]


@langflow_jax.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Member(Task):
    """Any letter of the prompt is right."""

    name = "member"

    def draw(self, rng):
        return (word := "".join(rng.sample("abcdefgh", 4))), rng.choice(word)

    def solves(self, prompt, response, reference):
        return len(response) == 1 and response in prompt


@pytest.mark.slow
def test_a_tasks_checker_judges_and_a_resumed_run_is_the_same(tmp_path):
    task = TINY | {"data.path": "task:member:train=2000,test=200", "eval.prompts": 200}
    whole = langflow_jax.train("quickstart:mdlm", tmp_path / "a", task | {"train.steps": 1500})
    for steps in (150, 1500):
        resumed = langflow_jax.train(
            "quickstart:mdlm", tmp_path / "b", task | {"train.steps": steps}
        )
    assert resumed["heldout/nll"] == whole["heldout/nll"]
    (result,) = langflow_jax.evaluate(tmp_path / "a", metrics="accuracy", calls=8)
    assert result["judge"] == "the checker of member"
    assert result["accuracy"] == whole["heldout/accuracy"] > 0.9  # An exact match is 1 in 4.


@pytest.mark.parametrize(
    ("prompt", "response", "given", "scored"),
    [
        ("the cat ", "saw", "the cat", " saw"),
        ("the cat", " saw", "the cat", " saw"),
        ("the ca", "t saw", "the", " cat saw"),
        ("", "the", "", "the"),
    ],
)
def test_a_plain_model_scores_the_tokens_of_the_whole_text(prompt, response, given, scored):
    tokenizer = get_tokenizer("openai-community/gpt2")
    model = dataclasses.replace(random_model("ar").checkpoint, tokenizer=tokenizer)
    first, second = texts.split_pair(prompt, response, model)
    assert (tokenizer.decode(first[1:]), tokenizer.decode(second)) == (given, scored)


def test_an_exact_conditional_is_a_ratio_of_joint_probabilities():
    model, rows = random_model("ar"), np.random.default_rng(0).integers(5, size=(4, 6))
    sizes = np.array([1, 2, 3, 5])
    prompts, responses = (
        [row[part(n)] for row, n in zip(rows, sizes, strict=True)]
        for part in (slice, lambda n: slice(n, None))
    )
    result = model.score(responses, prompts=prompts)
    whole, start = (
        model.score(rows, mask=np.arange(6) < x[:, None]) for x in (0 * sizes + 6, sizes)
    )
    assert_allclose(result.row_nats, whole.row_nats - start.row_nats, atol=1e-4)
    assert (result.kind, result.row_tokens.tolist()) == ("exact", [5, 4, 3, 1])


@pytest.mark.parametrize("name", every_objective())
def test_a_model_that_never_saw_given_tokens_has_no_conditional_bound(name):
    result = random_model(name).score(
        [[1, 2]] * 2, prompts=[[0], [0]], **{"steps": 2} if name != "ar" else {}
    )
    bounded = name in ("mdlm", "sedd_absorb", "d3pm_absorb", "bd3lm")
    assert result.kind == ("exact" if name == "ar" else "bound" if bounded else "not_a_bound")
    assert result.row_nats[0] == result.row_nats[1]  # One prompt's responses share their noise.


@pytest.mark.slow
@pytest.mark.parametrize("name", [x.values[0] for x in every_objective()])
def test_a_conditional_bound_is_above_how_rarely_the_sampler_gives_each_response(name, tmp_path):
    """Each prompt has three responses, of which the first letter decides the second."""
    odds = {"a": {"xy": 6, "yx": 3, "x": 1}, "b": {"xy": 1, "yx": 4, "x": 5}, "c": {"x": 1}}
    for split, prompts in [("train", "ab"), ("test", "c")]:
        pairs = [
            {"q": q, "a": a} for q in prompts for a, n in odds[q].items() for _ in range(8 * n)
        ]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    keys = {
        "data.path": str(tmp_path / "train.jsonl"),
        "data.heldout_path": str(tmp_path / "test.jsonl"),
    }
    keys |= {"data.prompt": "q", "data.field": "a", "data.length": 5, "train.steps": 1200}
    if name == "sedd_uniform":  # Few of its rows get noise that teaches anything.
        keys |= {"train.batch_size": 128, "train.steps": 2400, "optimizer.decay": "linear"}
    langflow_jax.train(f"quickstart:{name}", tmp_path / "run", TINY | keys | {"eval.prompts": 0})
    model = langflow_jax.load(tmp_path / "run")
    written = [x.response for x in model.sample(4096, prompt="a", steps=128)]
    shares = np.array([written.count(x) / 4096 for x in odds["a"]])
    assert_allclose(shares, [0.6, 0.3, 0.1], atol=0.1)

    estimator = model.spec.monitor()
    draws = [
        model.score(list(odds["a"]), prompts="a", estimator=estimator, seed=i) for i in range(24)
    ]
    nats = np.array([x.row_nats for x in draws])
    error = np.hypot(nats.std(0) / 24**0.5, np.sqrt((1 - shares) / (4096 * shares)))
    assert draws[0].kind in ("exact", "bound")
    assert (nats.mean(0) > -np.log(shares) - 4 * error).all()
