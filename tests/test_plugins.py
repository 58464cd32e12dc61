"""Objectives, samplers and blocks from outside the package, by way of the examples."""

import ast
import contextlib
import dataclasses
import json
import logging
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from objectives.test_enumeration import assert_frequencies, mdlm
from support import REFERENCE, SMALL, module, random_model
from training import runs

import langflow_jax
from langflow_jax import plugins
from langflow_jax.cli.main import main
from langflow_jax.config import load_config
from langflow_jax.errors import UserError
from langflow_jax.models.base import Vocabulary
from langflow_jax.nn.block import Block
from langflow_jax.objectives import OBJECTIVES
from langflow_jax.objectives.langflow_plus import LangFlowPlus
from langflow_jax.objectives.mdlm import MDLM, MaskedModel
from langflow_jax.sampling.continuous import FlowSampler
from langflow_jax.sampling.discrete import ChainSampler
from langflow_jax.spec import ModelSpec
from langflow_jax.tasks import find_task
from langflow_jax.training import block_check

EXAMPLES = runs.ROOT / "examples"
OBJECTIVE, SAMPLER, BLOCK = (str(EXAMPLES / f"{x}.py") for x in ("objective", "sampler", "block"))


@pytest.fixture(autouse=True)
def forget():
    """Takes back what a test has registered, at its end or when called."""
    before = {kind: dict(table) for kind, table in plugins.TABLES.items()}

    def restore():
        for kind, table in plugins.TABLES.items():
            table.clear()
            table.update(before[kind])
        for name in ("objective", "sampler", "block", "flow", "task", "mine", "other"):
            sys.modules.pop(name, None)

    yield restore
    restore()


@pytest.fixture
def command(capsys, forget, monkeypatch):
    """Runs a command as a new process would, with nothing registered."""
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log := logging.getLogger("langflow_jax"), name, getattr(log, name))

    def run(*words, status=None):
        forget()
        try:
            main([str(word) for word in words])
        except SystemExit as exit:
            assert exit.code == status, capsys.readouterr().err
        else:
            assert status is None
        return capsys.readouterr()

    return run


def test_the_example_task_takes_any_factors():
    plugins.load([str(EXAMPLES / "task.py")])
    task = find_task("task:factors:largest=30,test=5")
    assert all(task.solves(prompt, x, x) for prompt, x in task.pairs("test"))
    answers = ["4*21", "7*12", "1*84", "84", "", "7*13"]
    assert [task.solves("84", x, "7*12") for x in answers] == [True] * 2 + [False] * 4


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.name)
def test_an_example_is_short_and_imports_only_documented_names(file):
    source, page = file.read_text(), (runs.ROOT / "docs/python.md").read_text()
    assert len(source.splitlines()) < 40
    names = [f"`{name}" for name in re.findall(r"\blangflow_jax\.(\w+)[(\n]", source)]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            module = node.module.removeprefix("langflow_jax.")
            names += [f"`{module}.{alias.name}`" for alias in node.names]
    assert names
    assert [name for name in names if name not in page] == []


def test_an_objective_and_a_block_work_in_every_command(command, tmp_path):
    run, export, marker = tmp_path / "run", tmp_path / "export", tmp_path / "imported"
    named = ["--plugin", OBJECTIVE, "--plugin", BLOCK]
    chosen = runs.settings(runs.write_rows(tmp_path / "rows.npy"), model__block="squared_relu")
    keys = [f"--config.{key}={x}" for key, x in (chosen | {"method.power": 0.25}).items()]
    config = ["--config", "quickstart:reweighted", *keys]

    log = command("train", *named, *config, "--workdir", run).err
    muon = next(line for line in log.splitlines() if "Muon" in line)
    assert "blocks.*.w1.kernel" in muon and "modulation" not in muon and "bias" not in muon
    assert all(record["bound"] > record["loss"] > 0 for record in runs.records(run))
    command("train", *named, *config[:2], "--workdir", run, "--config.train.steps=6")
    command("export", *named, "--checkpoint", run, "--out", export)
    figures = [
        json.loads(
            command(
                "eval",
                *named,
                "--checkpoint",
                x,
                "--data",
                chosen["data.path"],
                "--steps=2",
                "--json",
            ).out
        )
        for x in (run, export)
    ]
    assert figures[0]["nll"] == figures[1]["nll"]
    assert figures[0]["protocol"]["objective"] == "reweighted"
    command("report", *named, run, "--out", tmp_path / "page.html", "--calls=2")
    assert "reweighted" in (tmp_path / "page.html").read_text()
    assert json.loads(command("plan", *named, *config, "--topology=v5e-8", "--json").out)["fits"]

    # What a checkpoint says of its plugins is only ever printed.
    (tmp_path / "trap.py").write_text(f"open({str(marker)!r}, 'w')")
    for file in (run / "run.json", export / "config.json"):
        record = json.loads(file.read_text())
        assert record["plugins"] == ["block.py", "objective.py"]
        file.write_text(json.dumps(record | {"plugins": [str(tmp_path / "trap.py")]}))
        error = command("sample", "--checkpoint", file.parent, status=2).err
        assert "trap.py" in error and "--plugin" in error and "'reweighted'" in error
    assert not marker.exists()


def test_a_sampler_and_its_option_work_on_an_existing_checkpoint(command):
    source = ["--plugin", SAMPLER, "--checkpoint", REFERENCE / "mdlm_tiny", "--sampler=remasking"]
    lines = command("sample", *source, "--remask", "0.5", "--steps=4", "--json").out.splitlines()
    model = langflow_jax.load(REFERENCE / "mdlm_tiny")
    same = model.sample(sampler=plugins.find("sampler", "remasking")(0.5), steps=4)
    assert [json.loads(line)["tokens"] for line in lines] == [x.tokens for x in same]
    masked = model.trajectories(8, sampler="remasking", remask=0.5, steps=4).tokens < 0
    assert (masked[:, 1:] & ~masked[:, :-1]).any()

    words = ["--metrics=generation", "--scorer=none", "--num=4", "--calls=4", "--remask=0.5"]
    protocol = json.loads(command("eval", *source, *words, "--json").out)["protocol"]
    assert (protocol["sampler"], protocol["options"]) == ("remasking", {"remask": 0.5})
    assert "--remask " in command("sample", "--help", "--plugin", SAMPLER, status=0).out
    assert "finite number" in command("sample", *source, "--remask=much", status=2).err
    assert "--sampler remasking" in command("sample", *source[:-1], "--remask=1", status=2).err
    with pytest.raises(UserError, match="duo has no sampler 'remasking'"):
        random_model("duo").sample(sampler="remasking")


def test_the_example_sampler_without_remasking_is_ancestral_sampling():
    plugins.load([SAMPLER])
    model = random_model("mdlm", 3, 2, spread=0.15)
    assert_frequencies(model.sample(8192, sampler="remasking", remask=0, steps=4), mdlm(model, 4))


def test_a_chain_sampler_self_conditions_on_its_last_prediction():
    class Twice(ChainSampler):
        name, model_type = "twice", MaskedModel

        def step(self, model, x, t, s, keys):
            return (
                jnp.where(s[0] > 0, x, model.predict(x, t).argmax())
                + 0 * model.predict(x, t).argmax()
            )

    model = random_model("mdlm", 50, spread=0.5, self_conditioning=0.5)
    network, x, t = module(model), jnp.array([[1, 2, 50, 50, 50, 50]]), jnp.ones(1)
    cold = network.predict(x, t)
    twice = network.summary(network.predict(x, t, self_cond=network.summary(cold, x)), x)
    expected = network.predict(x, t, self_cond=twice).argmax()[0, 2:].tolist()
    assert model.sample(1, sampler=Twice(), steps=2, prompt=[1, 2])[0].tokens[2:] == expected
    assert expected != cold.argmax()[0, 2:].tolist()


def test_a_solver_that_diverges_is_refused():
    class Diverging(FlowSampler):
        name = "diverging"

        def solve(self, denoise, z, grid, keys):
            return z / 0, denoise(z, grid[0], z, 0)

    with pytest.raises(UserError, match="not finite"):
        random_model("langflow").sample(sampler=Diverging(), steps=2)


def test_the_continuous_example_adds_to_its_parents_loss():
    plugins.load([str(EXAMPLES / "flow.py")])
    model = random_model("regressed", weight=2.0)
    total, (_, metrics) = jax.jit(model.loss)(*model.variables(), 1, np.ones((2, 6), int))
    assert metrics["squared_error"] > 0
    parts = metrics["loss"] + metrics["schedule_loss"] + 2 * metrics["squared_error"]
    assert float(total) == pytest.approx(float(parts), rel=1e-5)


def test_a_sampler_that_leaves_masks_is_refused():
    class Idle(ChainSampler):
        name, model_type = "idle", MaskedModel

        def step(self, model, x, t, s, keys):
            return x

    with pytest.raises(UserError, match="idle has left a mask"):
        random_model("mdlm").sample(sampler=Idle(), steps=1)


@pytest.mark.parametrize(
    ("name", "shift", "padded", "cause"),
    [
        ("ar", -1, False, "reads"),
        ("bd3lm", 1, False, "other than through its cache"),
        ("mdlm", -1, True, "reads padding"),
        ("bd3lm", 0, True, None),
    ],
)
def test_a_block_that_looks_past_the_mask_is_refused(name, shift, padded, cause):
    @langflow_jax.register
    class Shifting(Block):
        name = "shifting"

        def mlp(self, x):
            return super().mlp(jnp.roll(x, shift, 1).at[:, 0].set(0) if shift else x)

    network = dataclasses.replace(SMALL, block="shifting")
    with pytest.raises(UserError, match=cause) if cause else contextlib.nullcontext():
        block_check.check(ModelSpec(OBJECTIVES[name](), network, Vocabulary(5, 8)), padded)


def test_an_objective_gets_the_settings_and_the_student_of_the_one_that_it_extends():
    OBJECTIVES["mine"] = type("Mine", (LangFlowPlus,), {"name": "mine"})
    mine, theirs = (load_config(f"quickstart:{x}").to_dict() for x in ("mine", "langflow_plus"))
    assert mine == theirs | {"objective": "mine"}
    assert load_config("owt", {"objective": "mine_distilled"}).method.teacher.name == "mine"


def test_an_installed_package_and_a_module_register_too(tmp_path, monkeypatch, caplog):
    (tmp_path / "their_blocks.py").write_text(Path(BLOCK).read_text())
    (tmp_path / "my_objectives.py").write_text(Path(OBJECTIVE).read_text())
    (about := tmp_path / "theirs-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[langflow_jax.plugins]\na = their_blocks\nb = gone\n")
    monkeypatch.chdir(tmp_path)
    plugins.load(["my_objectives"])
    assert str(tmp_path) not in sys.path
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins.log, "handlers", [caplog.handler])
    plugins._entry_points.cache_clear()
    assert load_config("owt:reweighted", {"model.block": "squared_relu"}).method.power == 0.5
    assert "installed plugin gone" in caplog.text


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1\ny = x / 0", r"mine.py, line \d+: ZeroDivisionError"),
        ("def f(:", "SyntaxError"),
        ("@register\nclass A: name = 'a'", "must extend Objective"),
        ("@register\nclass A(MDLM): pass", "needs a `name`"),
        ("@register\nclass A(MDLM): name = 'duo'", "already .* 'duo'"),
        ("@register\nclass A(MDLM):\n name = 'a'\n size: int = 1", "dataclass"),
        ("@register\n@frozen\nclass A(MDLM):\n name = 'a'\n time_conditioning = 1", "annotation"),
        ("@register\nclass A(Objective): name = 'a'", "must define build, loss"),
        ("@register\n@frozen\nclass A(MDLM):\n name = 'a'\n size: tuple = ()", "A setting is"),
        ("@register\nclass A(MDLM):\n name = 'a'\n def sample(self): pass", "Make it a Sampler"),
    ],
)
def test_a_faulty_plugin_names_its_cause(tmp_path, source, cause):
    start = (
        "from langflow_jax import register\nfrom langflow_jax.objectives import MDLM, Objective\n"
    )
    start += "import dataclasses\nfrozen = dataclasses.dataclass(frozen=True)\n"
    (tmp_path / "mine.py").write_text(start + source)
    with pytest.raises(UserError, match=cause):
        plugins.load([str(tmp_path / "mine.py")])
        load_config("quickstart:a")


@pytest.mark.parametrize("order", [("mine", "other"), ("other", "mine")])
def test_a_file_that_another_imports_runs_once_and_counts_in_the_fingerprint(tmp_path, order):
    (tmp_path / "mine.py").write_text(Path(OBJECTIVE).read_text())
    (tmp_path / "other.py").write_text("from mine import Reweighted")
    plugins.load([f"{tmp_path}/{name}.py" for name in order])
    assert sys.modules["other"].Reweighted is OBJECTIVES["reweighted"]
    before = plugins.fingerprint()
    (tmp_path / "other.py").write_text("")
    assert plugins.fingerprint() != before


def test_a_field_is_a_key_with_its_type():
    @langflow_jax.register
    @dataclasses.dataclass(frozen=True)
    class Mine(MDLM):
        name: str = "mine"
        size: int = 1

    method = load_config("quickstart:mine", {"method.size": "3"}).to_dict()["method"]
    assert method == MDLM(pair_loss="cross_entropy").settings() | {"size": 3}


def test_help_lists_objectives_samplers_and_keys(command):
    train = command("train", "--help", "--plugin", OBJECTIVE, status=0).out
    assert all(f"\n  {name} " in train for name in OBJECTIVES)
    assert all(x in train for x in ("optimizer.decay=none", "method.power=0.5", "learning rate"))
    sample = command("sample", "--help", status=0).out
    assert all(x in sample for x in ("greedy_tail", "dpm", "--nucleus", "Top-p", "NFE"))
    assert "method.teacher_calls" in command("distill", "--help", status=0).out
    assert np.all([command(x, "-h", status=0).out for x in ("eval", "prepare", "plan", "report")])
