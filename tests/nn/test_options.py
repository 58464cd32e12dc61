"""The transformer's options against a plain NumPy network, and a noise level for each position."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from nn.test_transformer import DEEP, ROWS, cached_logits
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from support import full, module, random_model

from langflow_jax.continuous.noising import noise
from langflow_jax.errors import UserError
from langflow_jax.nn.attention import AttentionMask

LLAMA = dataclasses.replace(
    DEEP, heads=4, kv_heads=2, norm="rms", mlp="swiglu", qk_norm=True, tie_head=True
)


def llama(weights, tokens):
    w = {name.removeprefix("backbone."): np.float64(x) for name, x in weights.items()}

    def rms(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.scale"]

    def turned(x):
        pairs = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(range(len(x)), [1, 0.01]))
        return np.c_[pairs.real, pairs.imag]

    x = w["embedding"][tokens]
    for block in ("blocks.0.", "blocks.1."):
        parts = np.split(rms(x, block + "attention_norm.norm") @ w[block + "qkv.kernel"], 8, 1)
        heads = []
        for head in range(4):
            q = turned(rms(parts[head], block + "query_norm"))
            k = turned(rms(parts[4 + head // 2], block + "key_norm"))
            scores = np.where(np.tri(len(x)), q @ k.T / 2, -np.inf)
            heads.append(softmax(scores, 1) @ parts[6 + head // 2])
        x = x + np.hstack(heads) @ w[block + "attention_out.kernel"]
        gate, value = np.split(rms(x, block + "mlp_norm.norm") @ w[block + "up.kernel"], 2, 1)
        x = x + (gate * expit(gate) * value) @ w[block + "down.kernel"]
    return rms(x, "final_norm.norm") @ w["embedding"].T + w["output.bias"]


def test_all_the_options_together_with_and_without_the_cache():
    model = random_model("ar", length=10, network=LLAMA)
    expected = np.stack([llama(model.checkpoint.weights, row) for row in ROWS])
    causal = jax.jit(lambda x: full(module(model)(x, None, AttentionMask(causal=True))))
    assert_allclose(causal(ROWS), expected, atol=1e-4)
    assert_allclose(cached_logits(module(model), ROWS, 1, 10, None), expected, atol=1e-4)
    assert "output.weight" not in model.checkpoint.weights


def test_swiglu_has_as_many_weights_as_gelu():
    network = dataclasses.replace(DEEP, width=768)
    assert 3 * dataclasses.replace(network, mlp="swiglu").hidden_width == 2 * network.hidden_width


@pytest.mark.parametrize("name", ["plaid", "diffusion_lm"])
def test_a_model_with_nothing_to_tie_says_so(name):
    with pytest.raises(UserError, match=r"Leave out model\.tie_head"):
        random_model(name, network=LLAMA)


def test_learned_positions_limit_the_length():
    model = random_model("ar", network=dataclasses.replace(DEEP, learned_positions=8))
    with pytest.raises(UserError, match="longer than the 8"):
        model.sample(length=9)
    with pytest.raises(UserError, match="longer than the 8"):
        model.score(ROWS)


@pytest.mark.parametrize("name", ["langflow", "langflow_plus", "plaid", "diffusion_lm"])
def test_each_position_may_have_a_noise_level_of_its_own(name):
    """Where a position sees only itself, it gives what a whole row at its level would."""
    denoiser = module(random_model(name, length=10)).denoiser()
    denoiser = dataclasses.replace(denoiser, mask=AttentionMask(pattern=np.eye(10, dtype=bool)))
    e, rng = denoiser.table[ROWS], np.random.default_rng(0)
    epsilon, high = np.float32(rng.normal(size=e.shape)), rng.random(ROWS.shape) < 0.5
    run = jax.jit(lambda gamma: denoiser(noise(e, gamma, epsilon), gamma, epsilon))
    expected = np.where(high[..., None], run(jnp.full(2, 3.0)), run(jnp.full(2, -1.0)))
    assert_allclose(run(jnp.where(high, 3.0, -1.0)), expected, atol=1e-4)
