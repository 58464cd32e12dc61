"""The model for lm-evaluation-harness, on local tasks. It needs the extra `lm-eval`."""

import dataclasses
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import full, module, random_model

import langflow_jax
from langflow_jax.data import get_tokenizer
from langflow_jax.harness import HarnessModel
from langflow_jax.model import Model


def asked(*arguments):
    return [SimpleNamespace(args=x) for x in arguments]


def speaking(name):
    model = random_model(name, 257, 16, spread=0.5)
    return Model(dataclasses.replace(model.checkpoint, tokenizer=get_tokenizer("bytes")))


def nats(model, text, start=0):
    row = np.array([256, *text.encode()])
    log_p = jax.nn.log_softmax(full(module(model).next_tokens(row[None])))[0]
    return -log_p[np.arange(len(row) - 1), row[1:]][start:].sum()


def test_log_probabilities_are_the_networks_own():
    harness = HarnessModel(model := speaking("ar"))
    long = "0123456789" * 2
    found = harness.loglikelihood(asked(("ab ", "cd"), ("", "xyz"), (long, "!")))
    expected = nats(model, "ab cd", 2), nats(model, "xyz"), nats(model, long[-14:] + "!", 14)
    assert_allclose([-x for x, _ in found], expected, rtol=1e-4)
    rolled = harness.loglikelihood_rolling(asked((long,), ("",), ("a",)))
    expected = nats(model, long[:15]) + nats(model, long[15:]), 0, nats(model, "a")
    assert_allclose(np.negative(rolled), expected, rtol=1e-4)


@pytest.fixture(scope="module", params=["ar", "mdlm"])
def cycle(request, tmp_path_factory):
    """A model of plain text that has learned to count."""
    folder = tmp_path_factory.mktemp("cycle")
    lines = (" ".join("0123456789"[(i + j) % 10] for j in range(40 + i)) for i in range(200))
    (folder / "text.txt").write_text("\n".join(lines))
    keys = {"data.path": str(folder / "text.txt"), "data.document": "line", "data.length": 16}
    keys |= {"model.width": 32, "train.steps": 600, "eval.tokens": 0, "eval.samples": 0}
    langflow_jax.train(f"quickstart:{request.param}", folder / "run", keys)
    return folder / "run"


def test_greedy_continuations_and_stops(cycle):
    harness = HarnessModel(str(cycle))
    (right, greedy), (wrong, other) = harness.loglikelihood(asked(("1 2", " 3"), ("1 2", " 7")))
    assert (greedy, other) == (True, False) and right > wrong + 3
    requests = ("1 2", {"until": ["5"]}), ("7 8 ", {"max_gen_toks": 4}), ("2 3", {"until": ["5"]})
    assert harness.generate_until(asked(*requests)) == [" 3 4 ", "9 0", " 4 "]


def test_the_harnesss_own_command_runs_without_pytorch(cycle, tmp_path):
    records = [{"q": f"{i} {i + 1}", "choices": [str(i + 2), str(i)], "right": 0} for i in range(7)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    task = {
        "task": "counting",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "counting.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "langflow_jax.harness", "--model", "langflow"]
    command += ["--model_args", f"checkpoint={cycle}", "--tasks", str(tmp_path / "counting.yaml")]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    subprocess.run(
        [*command, "--output_path", tmp_path / "out"], env=os.environ | offline, check=True
    )
    (file,) = (tmp_path / "out").rglob("results*.json")
    assert json.loads(file.read_text())["results"]["counting"]["acc,none"] == 1
