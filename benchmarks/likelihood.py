"""How far the likelihood figures and their errors can be trusted, on the tiny reference model.

python benchmarks/likelihood.py calibration   stated errors against observed spreads
python benchmarks/likelihood.py cost          network calls for a given mc_stderr, ours and theirs
python benchmarks/likelihood.py steps         the ODE bound's discretisation error
"""

import argparse
import functools

import chain
import jax
import jax.numpy as jnp
import numpy as np

import langflow_jax
from langflow_jax.continuous.likelihood import ode_terms
from langflow_jax.continuous.noising import noise
from langflow_jax.evaluation import likelihood
from langflow_jax.nn.vocabulary import cross_entropy
from langflow_jax.nn.weights import Weights
from langflow_jax.objectives.base import Scoring
from langflow_jax.parallel import randomness
from langflow_jax.spec import ModelSpec


def chain_rows(count: int, seed: int) -> np.ndarray:
    """Fresh rows from the Markov chain that the model was trained on."""
    return chain.chain_rows(chain.reference_chain(), count, seed=seed)


def calibration(model: langflow_jax.Model, trials: int, rows: int, **how: object) -> dict:
    """The observed spread over the stated error. Both are 1 if the errors are right."""

    def ratio(error: str, row_seeds: list[int]) -> float:
        figures = [
            model.score(chain_rows(rows, row_seed), seed=seed, **how)
            for seed, row_seed in enumerate(row_seeds)
        ]
        stated = np.sqrt(np.mean([getattr(figure, error) ** 2 for figure in figures]))
        return np.std([figure.nll for figure in figures], ddof=1) / stated

    return {
        "seeds / mc_stderr": ratio("mc_stderr", [0] * trials),
        "fresh rows / stderr": ratio("stderr", list(range(trials))),
    }


@functools.partial(jax.jit, static_argnums=0)
def published_nats(
    spec: ModelSpec, weights: Weights, tokens: jax.Array, key: jax.Array, steps: int
) -> jax.Array:
    """The authors' estimator: Gaussian probes, a detached first pass, and LD/2 for ½‖ε‖²."""
    denoiser = spec.bind(weights).denoiser()
    schedule, e = denoiser.model.gamma, denoiser.table[tokens]
    start, probes = randomness.split(jax.random.split(key, len(e)), 2)
    epsilon = randomness.normal(start, *e.shape[1:])

    def flow(z: jax.Array, gamma: jax.Array, call: jax.Array) -> tuple[jax.Array, jax.Array]:
        probe = randomness.normal(randomness.fold(probes, call), *e.shape[1:])
        c = denoiser.first_pass(z, gamma)
        f, tangent = jax.jvp(lambda z: denoiser(z, gamma, c), (z,), (probe,))
        return f, jnp.sum(probe * tangent, (1, 2))

    low = schedule(jnp.zeros(len(e)))
    z = noise(e, low, epsilon)
    logits = denoiser.logits(z, low, denoiser.first_pass(z, low))
    terms = ode_terms(flow, schedule, e, epsilon, jnp.ones(tokens.shape, bool), steps)
    constant = jnp.sum(epsilon**2 - 1, (1, 2)) / 2
    return logits.map(cross_entropy, tokens).sum(1) + sum(terms.values()) + constant


def cost(model: langflow_jax.Model, rows: int, steps: int) -> dict:
    """Each estimator's noise on one row. The calls for a given error go with its square."""
    tokens, weights = chain_rows(rows, 0), model.runner().weights
    theirs = [
        published_nats(model.spec, weights, tokens, jax.random.key(seed), steps) for seed in (0, 1)
    ]
    ours = [_ode_nats(model, tokens, Scoring(steps), seed) for seed in (0, 1)]
    their_sd, our_sd = (np.sqrt(np.mean((a - b) ** 2) / 2) / 16 for a, b in (theirs, ours))
    # A derivative counts as one more pass, and they take none through the first of the two.
    passes = 4 / 3
    return {
        "published, nats a token": their_sd,
        "ours, nats a token": our_sd,
        "their passes / ours": (their_sd / our_sd) ** 2 / passes,
    }


def discretisation(model: langflow_jax.Model, rows: int, counts: list[int]) -> dict:
    """The excess over the last count of intervals, with the same noise and probe for all."""
    tokens = chain_rows(rows, 0)
    *coarse, fine = (_ode_nats(model, tokens, Scoring(n, True), 0) / 16 for n in counts)
    return {
        f"{n} intervals": f"{np.mean(x - fine):+.4f} ± {np.std(x - fine, ddof=1) / rows**0.5:.4f}"
        for n, x in zip(counts, coarse, strict=False)
    }


def _ode_nats(
    model: langflow_jax.Model, tokens: np.ndarray, scoring: Scoring, seed: int
) -> np.ndarray:
    names, rows = np.arange(len(tokens), dtype=np.uint32), len(tokens)
    fixed = model.spec, "ode", scoring, np.uint32(seed)
    score = functools.partial(likelihood.score_batch, *fixed)
    inputs = tokens, None, names, 0 * names
    (terms,) = model.runner().batches(score, lambda _: inputs, range(rows), rows)
    return np.asarray(sum(term for name, term in terms.items() if name != "tokens"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=("calibration", "cost", "steps"))
    study, model = parser.parse_args().study, langflow_jax.load(chain.TINY)
    if study == "calibration":
        results = {
            f"{estimator}, {name}": ratio
            for estimator in ("ode", "sde")
            for name, ratio in calibration(model, 100, 32, estimator=estimator, steps=16).items()
        }
    elif study == "cost":
        results = cost(model, 256, 128)
    else:
        results = discretisation(model, 256, [16, 32, 64, 128, 256])
    for name, value in results.items():
        print(f"{name:<28}{value if isinstance(value, str) else format(value, '.3f')}")


if __name__ == "__main__":
    main()
