"""What a run finds out before it trains: whether it fits, and whether kernel and workdir work."""

import dataclasses
import json
import logging
import resource
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from support import SMALL, random_model, tokens_of
from training import runs

from langflow_jax import api
from langflow_jax.config import load_config
from langflow_jax.data import corpus
from langflow_jax.errors import UserError
from langflow_jax.io import checkpointing
from langflow_jax.nn import attention
from langflow_jax.parallel import batching, memory, sharding
from langflow_jax.planning.plan import planned_spec
from langflow_jax.sampling import generate
from langflow_jax.training import fitting, footprint, monitor


def with_room(capacity):
    return mock.patch.object(memory, "room", lambda: memory.Room(int(capacity)))


def test_the_search_finds_the_fewest_parts_that_fit():
    rng, choices = np.random.default_rng(0), [1, 2, 3, 4, 6, 8, 12, 16, 24, 48]
    for fixed, rows, free in rng.integers([0, 1, -20], [50, 2000, 400], (500, 3)):
        working = mock.Mock(side_effect=lambda parts, a=fixed, b=rows: a + b / parts)
        expected = next((n for n in choices if fixed + rows / n <= free), 48)
        assert fitting.fewest_parts(choices, free, working) == expected
        assert fixed > free / 4 or working.call_count <= 3


@pytest.mark.slow
def test_a_batch_too_large_is_split_even_if_the_estimate_is_wrong(
    data, reference, tmp_path, caplog, monkeypatch
):
    config = load_config("text8", runs.settings(data))
    whole = fitting.fit(config, sharding.make_mesh(config.mesh), planned_spec(config), False)
    assert whole.parts == 1

    caplog.clear()
    monkeypatch.setattr(footprint, "working_bytes", lambda *_: 0)
    monkeypatch.setattr(fitting.log, "handlers", [caplog.handler])
    with with_room(0.6 * whole.peak_bytes), caplog.at_level(logging.INFO, fitting.log.name):
        api.train(config, tmp_path)
    assert "With train.accumulation=" in caplog.text
    assert "train.accumulation=1," not in caplog.text
    for got, expected in zip(runs.records(tmp_path), runs.records(reference), strict=True):
        assert got == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("capacity", "accumulation", "remedy"),
    [(10**4, 0, "Raise mesh.fsdp"), (10**6, 1, "raise train.accumulation, or leave it unset")],
)
def test_a_step_that_cannot_fit_is_refused_before_the_corpus_is_prepared(
    tmp_path, monkeypatch, capacity, accumulation, remedy
):
    (text := tmp_path / "text.txt").write_text("some words\n" * 1000)
    monkeypatch.setattr(corpus, "write_corpus", lambda *_: pytest.fail("It was prepared."))
    keys = runs.settings(str(text), train__accumulation=accumulation, train__batch_size=256)
    with with_room(capacity), pytest.raises(UserError, match=remedy):
        api.train("text8:ar", tmp_path / "run", keys)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("label", ["", "kind"])
def test_raw_text_is_fitted_once_and_a_finished_run_never(tmp_path, label):
    records = ({"text": f"line {'a' * n}", "kind": "ab"[n % 2]} for n in range(200))
    (text := tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, records)))
    keys = runs.settings(str(text), train__steps=1, data__label=label)
    with mock.patch.object(fitting, "fit", side_effect=fitting.fit) as fit:
        for _ in range(2):
            api.train("text8:ar", tmp_path / "run", keys)
    assert fit.call_count == 1


def test_a_compiler_that_runs_out_of_memory_on_any_host_counts_on_all(monkeypatch):
    traced = jax.jit(lambda x: x + 1).trace(1.0)
    monkeypatch.setattr(memory.distributed, "gather", lambda own: [own, -1])
    with with_room(1000):
        assert memory.needed(traced) > 1000


def test_the_room_is_the_pool_of_the_smallest_device_or_the_limit_on_the_process(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**30, -1))
    assert memory.room() == (2**30, 0.5)
    devices = [mock.Mock(memory_stats=lambda n=n: {"bytes_limit": n}) for n in (900, 700)]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    assert memory.room().capacity == 700


@pytest.mark.parametrize(("name", "hook"), [("langflow", "profile"), ("bd3lm", "calibration")])
def test_held_out_hooks_in_parts_give_the_same_in_less_memory(name, hook):
    model, rng = random_model(name, length=32), np.random.default_rng(0)
    rows = rng.integers(5, size=(32, 32)), np.arange(32) < rng.integers(4, 33, size=(32, 1))
    arguments = (model.checkpoint.weights, *rows)
    whole, split = (
        getattr(monitor, hook).lower(model.spec, parts, *arguments).compile() for parts in (1, 8)
    )
    expected, got = whole(*arguments), split(*arguments)
    assert expected
    for key, value in expected.items():
        np.testing.assert_allclose(got[key], value, rtol=1e-5)
    assert memory.peak(split) < memory.peak(whole) / 3


def test_samples_come_in_batches_that_fit():
    model = random_model("mdlm", length=32)
    how = generate.choose(model.spec, steps=2)
    needs, needed = [], memory.needed

    def measure(traced):
        needs.append(needed(traced))
        return needs[-1]

    with mock.patch.object(memory, "needed", measure):
        (whole,) = generate.samples(model.runner(), 14, how)
        with with_room(0.4 * needs[0]):
            (split,) = generate.samples(model.runner(), 14, how)
    assert needs[-1] < 0.36 * needs[0] < needs[-2]
    np.testing.assert_array_equal(split, whole)


@pytest.mark.parametrize(("gigabytes", "fsdp"), [(1, 1), (6, 2), (13, 4), (99, 8)])
def test_weights_are_split_for_inference_only_as_far_as_needed(monkeypatch, gigabytes, fsdp):
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    monkeypatch.setattr(sharding, "make_mesh", lambda config: config.fsdp)
    with with_room(16e9):
        assert batching.inference_mesh({"w": mock.Mock(nbytes=gigabytes * 1e9)}) == fsdp


def test_casting_the_weights_once_changes_no_sample():
    model = random_model("ar", network=dataclasses.replace(SMALL, dtype="bfloat16"))
    ready = model.spec.for_inference(model.checkpoint.weights)
    assert ready["backbone.blocks.0.up.kernel"].dtype == ready["output.weight"].dtype == "bfloat16"
    assert ready["embedding"].dtype == "float32"
    once = tokens_of(model.sample(8))
    jax.clear_caches()
    with mock.patch.object(type(model.spec), "for_inference", lambda _, weights: weights):
        np.testing.assert_array_equal(tokens_of(model.sample(8)), once)


def test_a_wrong_kernel_stops_the_run_and_the_named_setting_avoids_it(data, tmp_path, monkeypatch):
    def ignores_the_mask(q, k, v, mask):
        return attention.plain_attention(q, k, v, attention.AttentionMask())

    monkeypatch.setattr(attention, "fused_kernel", lambda *_: ignores_the_mask)
    with pytest.raises(UserError, match=r"causal attention.*wrong.*model\.attention=plain"):
        api.train("text8:ar", tmp_path / "run", runs.settings(data))
    assert not (tmp_path / "run").exists()

    api.train("text8:ar", tmp_path / "run", runs.settings(data, model__attention="plain"))
    monkeypatch.undo()
    runs.train(tmp_path / "plain", data, "ar")
    assert runs.losses(tmp_path / "run") == runs.losses(tmp_path / "plain")


@pytest.mark.parametrize("fault", ["unwritable", "unlisted", "altered"])
def test_a_workdir_that_loses_checkpoints_stops_the_run_before_its_first_step(
    data, reference, tmp_path, fault
):
    wait = checkpointing.Saver.wait

    def alter(saver):
        wait(saver)
        for file in saver.folder.glob("0/weights/ocdbt.process_0/d/*"):
            file.write_bytes(bytes(file.stat().length))

    faults = {
        "unwritable": ("ocp.AsyncCheckpointer.save", mock.Mock(side_effect=OSError("Read-only"))),
        "unlisted": ("saved_steps", lambda folder: []),
        "altered": ("Saver.wait", alter),
    }
    name, replacement = faults[fault]
    with (
        mock.patch(f"{checkpointing.__name__}.{name}", replacement),
        pytest.raises(UserError, match=r"Cannot write|could not be read back"),
    ):
        runs.train(tmp_path, data, after=lambda step: pytest.fail("It trained."))
    runs.train(tmp_path, data)
    assert runs.records(tmp_path) == runs.records(reference)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "4", "6"]


def test_every_device_gets_an_equal_share_of_the_noise():
    """Row i of n is masked with a probability near i/n."""
    order = sharding.dealt(512, 8)
    assert sorted(order) == list(range(512))
    assert np.ptp(order.reshape(8, -1).mean(1) / 512) < 0.02


FAULTS = """
import resource, jax, jax.numpy as jnp
from langflow_jax.parallel import sharding
sharding.make_mesh(sharding.MeshConfig())
call, x = jax.jit(lambda x: (x[:, None] + x[:1000]) @ x[:2000].reshape(-1, 2)), jnp.ones(10_000)
for _ in range(12):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    call(x).block_until_ready()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only glibc is tuned")
def test_a_program_s_working_memory_is_not_faulted_in_again_at_each_call():
    def faults(**variables):
        command = [sys.executable, "-c", FAULTS]
        counts = subprocess.check_output(command, env=runs.environment() | variables).split()
        return min(map(int, counts))

    assert 20 * faults() < faults(MALLOC_PERTURB_="0")  # any such variable keeps our hands off
