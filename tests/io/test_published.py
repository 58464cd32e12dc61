"""Checkpoints in the published layouts give their logits, and nothing else loads."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from support import REFERENCE, full, module, reference

import langflow_jax
from langflow_jax.errors import UserError


def edited(tmp_path, name, config=None, tensors=None):
    """A copy of a reference checkpoint with entries replaced, or removed where they are None."""
    folder = shutil.copytree(REFERENCE / name, tmp_path / name)
    settings = json.loads((folder / "config.json").read_text()) | (config or {})
    arrays = load_file(folder / "model.safetensors") | (tensors or {})
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in settings.items() if v is not None})
    )
    save_file({k: v for k, v in arrays.items() if v is not None}, folder / "model.safetensors")
    return folder


def assert_logits(model, predict, expected):
    """Compares the raw logits, before the mask's is ruled out."""
    raw = jax.jit(
        lambda: full(predict()._replace(head=model.output.head(jnp.float32, model.embedding)))
    )()
    assert_allclose(raw, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("timed", [False, True])
def test_mdlm(tmp_path, timed):
    io = reference("mdlm_tiny/io")
    model = module(langflow_jax.load(edited(tmp_path, "mdlm_tiny", {"time_conditioning": timed})))
    t = jnp.asarray(-np.expm1(-io["sigma"]) / 0.999)
    expected = io["logits_time_conditioned" if timed else "logits"]
    assert model.kernel.mask_id == 10
    assert_logits(model, lambda: model.predict(io["input_ids"], t), expected)


def test_duo():
    io, model = reference("duo_tiny/io"), module(langflow_jax.load(REFERENCE / "duo_tiny"))
    sigma = jnp.asarray(io["sigma"])
    assert_logits(model, lambda: model(io["input_ids"], sigma), io["logits"])
    soft = jax.nn.softmax(jnp.asarray(io["soft_input"])) @ model.embedding[...]
    assert_logits(model, lambda: model(soft, sigma), io["logits_soft"])


def test_bd3lm():
    io, model = reference("bd3lm_tiny/io"), module(langflow_jax.load(REFERENCE / "bd3lm_tiny"))
    assert_logits(model, lambda: model.two_streams(*np.split(io["input_ids"], 2, 1)), io["logits"])


def test_bd3lm_takes_its_window_from_the_tensors_or_the_config_or_the_defaults(tmp_path):
    def window(case, stated, saved):
        names = ("sampling_eps_min", "sampling_eps_max")
        config = dict(zip(names, stated, strict=True)) | {"var_min": any(saved)}
        tensors = {name: x and np.array(x) for name, x in zip(names, saved, strict=True)}
        folder = edited(tmp_path / case, "bd3lm_tiny", config, tensors)
        return langflow_jax.load(folder).checkpoint.weights["window"]

    assert_allclose(window("searched", (0.1, 0.9), (0.3, 0.8)), [0.3, 0.8])
    assert_allclose(window("stated", (0.1, 0.9), (None, None)), [0.1, 0.9])
    assert_allclose(window("neither", (None, None), (None, None)), [0.001, 1])
    with pytest.raises(UserError, match="sampling_eps_max is missing"):
        window("half", (0.1, 0.9), (0.3, None))


def test_langflow_without_the_logit_term(tmp_path):
    io = reference("langflow_tiny/io")
    model = module(langflow_jax.load(edited(tmp_path, "langflow_tiny", {"use_bias": False})))
    gain = np.sqrt(1 / (1 + np.exp(io["gamma"]))) * (1 + np.exp(-io["gamma"]))
    term = gain[:, None, None] * io["z"] @ np.asarray(model.table()).T
    logits = jax.jit(lambda z: full(model.denoiser().logits(z, io["gamma"], 0 * z)))(io["z"])
    assert_allclose(logits, io["logits_cold"] - term, rtol=1e-4, atol=1e-4)


def test_half_precision_files_load(tmp_path):
    tensors = load_file(REFERENCE / "mdlm_tiny/model.safetensors")
    halved = {name: x.astype(jnp.bfloat16) for name, x in tensors.items()}
    weights = langflow_jax.load(edited(tmp_path, "mdlm_tiny", tensors=halved)).checkpoint.weights
    assert_allclose(weights["embedding"], tensors["backbone.vocab_embed.embedding"], rtol=0.01)


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({}, {"proposal.loc": None}, "proposal.loc is missing"),
        ({}, {"extra": np.zeros(1)}, "extra is not part"),
        ({}, {"proposal.loc": np.array(np.nan)}, "not finite"),
        ({}, {"backbone.rotary_emb.inv_freq": np.ones(4)}, "rotary"),
        ({"vocab_size": 17}, {}, r"has shape \(16, 32\), not \(17, 32\)"),
        ({"n_blocks": 1}, {}, "blocks.1.* is not part"),
        ({"n_heads": 2}, {}, "inv_freq has shape"),
        ({"self_conditioning": False}, {}, "self_cond_proj.weight is not part"),
        ({"cond_dim": None}, {}, "cond_dim"),
        ({"model_type": "gpt2"}, {}, "gpt2"),
    ],
)
def test_loading_is_strict(tmp_path, config, tensors, cause):
    with pytest.raises(UserError, match=cause):
        langflow_jax.load(edited(tmp_path, "langflow_tiny", config, tensors))
