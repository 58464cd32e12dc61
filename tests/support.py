"""Small models and reference data for the tests."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from langflow_jax.io.pretrained import Checkpoint
from langflow_jax.model import Model
from langflow_jax.models.base import Batch, Vocabulary
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.objectives import OBJECTIVES
from langflow_jax.objectives.hooks import BeforeStep
from langflow_jax.spec import ModelSpec

REFERENCE = Path(__file__).parent / "reference"
CHAIN = REFERENCE / "langflow_tiny"
SMALL = TransformerConfig(width=16, blocks=1, heads=2, condition_width=8, dropout=0.0)


def every_objective(*quick):
    """Their names as a test's cases, all marked slow but the `quick` ones."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in OBJECTIVES]


def reference(name):
    return load_file(REFERENCE / f"{name}.safetensors")


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def batch_of(tokens, mask=None, seed=0):
    return Batch(jnp.asarray(tokens, jnp.int32), mask, keys(len(tokens), seed))


def random_model(name, size=5, length=6, network=SMALL, spread=0.25, **method):
    """A model whose parameters are all random, so that no layer is switched off."""
    spec = ModelSpec(OBJECTIVES[name](**method), network, Vocabulary(size, length))
    rng = np.random.default_rng(0)
    params, buffers = jax.device_get(jax.jit(spec.initialise)(jax.random.key(0)))
    params = {key: x + spread * rng.normal(size=x.shape) for key, x in params.items()}
    weights = params | buffers | spec.statistics(rng.integers(size, size=(64, length)))
    if isinstance(spec.objective, BeforeStep):
        weights |= spec.changed(weights, spec.objective.before_step, 10**6)
    weights = {key: np.asarray(weights[key], x.dtype) for key, x in spec.shapes().items()}
    return Model(Checkpoint(spec, weights, None, {"checkpoint": "random"}))


def module(model):
    """The nnx module inside a `Model`."""
    return model.spec.bind(jax.tree.map(jnp.asarray, model.checkpoint.weights))


def full(logits):
    """Forms all the logits, which only a test should."""
    return logits.map(lambda row: row)


def chain_nll(rows, skip_first=False):
    """The true nats a token of rows from the reference chain."""
    transition = reference("langflow_tiny/io")["transition"]
    nats = -np.log(transition[rows[:, :-1], rows[:, 1:]]).sum(1).mean()
    length = rows.shape[1]
    return nats / (length - 1) if skip_first else (nats + np.log(len(transition))) / length


def tokens_of(samples):
    return np.array([sample.tokens for sample in samples])
