"""Losses and reverse steps against the published implementations, in float64 and float32."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import SMALL, reference

from langflow_jax.discrete import draws, duality, kernels, masking, schedule, scores
from langflow_jax.discrete.kernels import Resampling, Span
from langflow_jax.models.base import Vocabulary
from langflow_jax.nn.vocabulary import cross_entropy
from langflow_jax.objectives import bd3lm, duo, sedd
from langflow_jax.objectives.mdlm import weighted_cross_entropy

STATES = 11


@pytest.fixture(params=[np.float64, np.float32], ids=lambda dtype: dtype.__name__)
def load(request):
    """Reads a file's arrays in this precision. Its `match` compares with one of them."""
    wide = request.param == np.float64

    def read(name):
        arrays = reference(name)
        given = types.SimpleNamespace(**jax.tree.map(jnp.asarray, arrays))

        def match(key, value, tolerance=1e-9 if wide else 1e-4):
            np.testing.assert_allclose(value, arrays[key], tolerance, tolerance, err_msg=key)

        given.match, given.wide = match, wide
        given.mask = int(arrays["mask_id"]) if "mask_id" in arrays else None
        if "raw" in arrays:
            given.kernel, given.logits = (
                Resampling(STATES, given.mask),
                draws.exclude(given.raw, given.mask),
            )
        if "s" in arrays:
            given.early, given.late = (jnp.tile(x[:, None], 8) for x in (given.s, given.t))
        return given

    with jax.enable_x64(wide):
        yield read


def normalised(weights):
    return weights.clip(0) / weights.clip(0).sum(-1, keepdims=True)


def subs(logits, xt, mask):
    return jnp.where((xt == mask)[..., None], jax.nn.softmax(logits), jax.nn.one_hot(xt, STATES))


def unmasking_step(p, xt, mask, s, t):
    """One step of `reveal_times`, which leaves a mask with probability s/t."""
    span = Span(*(jnp.broadcast_to(schedule.sigma(x)[:, None], xt.shape) for x in (s, t)))
    return kernels.posterior(Resampling(STATES, mask), p, xt, span)


def test_ar(load):
    r = load("ar")
    r.match("loss", cross_entropy(r.logits, r.x0[:, 1:]))


def test_mdlm(load):
    r = load("mdlm")
    loss = (r.xt == r.mask) * weighted_cross_entropy(r.logits, r.x0, 1 / r.late)
    r.match("loss", loss)
    r.match("mean_loss", loss.mean())
    r.match("probs", subs(r.logits, r.xt, r.mask))
    r.match("reverse", unmasking_step(r.probs, r.xt, r.mask, r.s, r.t))


def test_d3pm_absorb(load):
    r = load("d3pm_absorb")
    span = Span(-jnp.log1p(-r.early), -jnp.log1p(-jnp.minimum(r.late, 1 - 1e-15)))
    loss = r.num_steps * kernels.step_divergence(r.raw, r.x0, r.xt, span, r.kernel)
    r.match("loss_diffusion", loss, 1e-9 if r.wide else 1e-3)
    r.match("cond", schedule.sigma(r.step / r.num_steps))


@pytest.mark.parametrize("objective", [sedd.SEDDAbsorb(), sedd.SEDDUniform()], ids=lambda x: x.name)
def test_sedd(load, objective):
    r = load(objective.name)
    vocabulary = Vocabulary(STATES, 8, r.mask)
    model = nnx.eval_shape(lambda: objective.build(SMALL, vocabulary, nnx.Rngs(0)))
    sigma = model.sigma(r.late)
    r.match("cond", sigma[:, 0])
    r.match("log_score", scores.log_score(r.raw, r.xt, sigma, r.kernel))
    if r.mask is None:
        r.match("loss", model.token_loss(r.raw, r.x0, r.xt, r.late))
    else:
        loss = sedd.ScoreModel.token_loss(None, r.logits, r.x0, r.xt, r.late)
        r.match("loss", (r.xt == r.mask) * loss)
    for sampler in objective.samplers:
        weights = sampler.weights(model, r.logits, r.xt, r.late, r.early)
        r.match(f"{sampler.name}_weights", weights)
        r.match(f"reverse_{sampler.name}", normalised(weights))
        last = sampler.weights(model, r.logits, r.xt, r.late, 0 * r.late - 1)
        r.match("denoise_weights", last)


def test_duo(load):
    r = load("duo")
    sigma, p = schedule.sigma(r.late), jax.nn.softmax(r.raw)
    r.match("cond", sigma[:, 0])
    r.match("loss", duo.token_loss(r.raw, r.x0, r.xt, sigma, schedule.rate(r.late)))
    r.match("reverse", kernels.posterior(r.kernel, p, r.xt, Span(schedule.sigma(r.early), sigma)))
    r.match("reverse_final", kernels.posterior(r.kernel, p, r.xt, Span(0 * sigma, sigma)))


def test_duo_guidance(load):
    r = load("duo")
    span = Span(schedule.sigma(r.early), schedule.sigma(r.late))
    steps = [
        kernels.posterior(r.kernel, jax.nn.softmax(x), r.xt, span) for x in (r.raw, r.raw_uncond)
    ]
    r.match("reverse_guided", jax.nn.softmax(draws.guide(*steps, weight=r.guidance)))


def test_duo_distillation(load):
    r = load("duo_distill")
    student = duo.ConsistencyStudent(*r.gamma_range.tolist(), teacher=duo.DUO())
    # Every coordinate of the noise, with x₀'s first.
    ids = (r.x0[..., None] + jnp.arange(STATES)) % STATES
    (xt, _), (xs, _) = student.states(
        ids, jnp.take_along_axis(r.noise, ids, -1), r.u, r.delta, STATES
    )
    r.match("xt", xt)
    r.match("xs", xs)
    r.match("loss", duo.consistency_loss(r.raw_student, r.raw_teacher, lambda raw: raw))


def test_duo_gaussian_map(load):
    r = load("duo_gaussian_map")
    r.match("alpha", jnp.stack([duality.survival(r.gamma, int(size)) for size in r.vocab_sizes]))
    low, high = r.gamma_range.tolist()
    t = (r.gamma - low) / (high - low)
    noises = [duo.gaussian_noise(t, low, high, int(size)) for size in r.vocab_sizes[1:]]
    r.match("alpha_table", jnp.stack([jnp.exp(-sigma) for _, sigma, _ in noises]), 1e-4)
    r.match("dalpha_dt_table", jnp.stack([-rate * jnp.exp(-s) for _, s, rate in noises]), 2e-3)


def test_bd3lm(load):
    r = load("bd3lm")
    for key, low in [("loss_unit_weight", 0.6), ("loss", 1e-3)]:
        weight = bd3lm.training_weight(r.t, low)
        r.match(key, loss := (r.xt == r.mask) * weighted_cross_entropy(r.logits, r.x0, weight))
    r.match("mean_loss_eval", loss[:, 1:].mean())
    for key, nucleus in [("block_reverse", 1), ("block_reverse_nucleus", 0.9)]:
        logits = draws.sharpen(draws.exclude(r.block_raw, r.mask), nucleus=nucleus)
        p = subs(logits, r.block_xt, r.mask)
        r.match(key, unmasking_step(p, r.block_xt, r.mask, r.block_s, r.block_t))


@pytest.mark.parametrize("block", [2, 4])
def test_bd3lm_attention_pattern(block):
    assert (masking.two_stream_pattern(8, block) == reference("bd3lm_masks")[f"block{block}"]).all()
