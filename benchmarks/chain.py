"""Trains each objective on a Markov chain, whose true likelihood is known, with the quick start.

    python benchmarks/chain.py [--objectives NAME …] [--vocabulary V --length L]

Each must close at least half of the distance from the unigram value to the truth in 2,000 steps,
and none may pass the truth by more than its error. The default chain is the reference one.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import langflow_jax
from langflow_jax.objectives import OBJECTIVES

TINY = Path(__file__).parents[1] / "tests/reference/langflow_tiny"


def reference_chain() -> np.ndarray:
    return safetensors.numpy.load_file(TINY / "io.safetensors")["transition"]


def chain_rows(transition: np.ndarray, count: int, length: int = 16, seed: int = 0) -> np.ndarray:
    """Fresh rows, whose first token is uniform."""
    cumulative, rng = transition.cumsum(1), np.random.default_rng(seed)
    columns = [rng.integers(len(cumulative), size=count)]
    for _ in range(length - 1):
        columns.append((rng.random((count, 1)) > cumulative[columns[-1], :-1]).sum(1))
    return np.stack(columns, 1).astype(np.int32)


def transition_divergence(rows: np.ndarray) -> float:
    """KL of the rows' transitions from the chain's, which repetitive samples cannot game."""
    transition = reference_chain()
    counts = np.zeros_like(transition)
    np.add.at(counts, (rows[:, :-1], rows[:, 1:]), 1)
    seen = counts > 0
    observed = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    return (counts[seen] * np.log(observed[seen] / transition[seen])).sum() / counts.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--objectives", nargs="+", choices=OBJECTIVES, default=list(OBJECTIVES))
    parser.add_argument("--vocabulary", type=int, help="use a random chain of this many tokens")
    parser.add_argument("--length", type=int, default=16)
    args = parser.parse_args()

    transition = reference_chain()
    if size := args.vocabulary:
        transition = np.random.default_rng(0).dirichlet(np.full(size, 4 / size), size)
    train, test = (chain_rows(transition, n, args.length, n) for n in (20_000, 4096 // args.length))
    first = np.full((len(test), 1), np.log(len(transition)))
    truth = np.c_[first, -np.log(transition[test[:, :-1], test[:, 1:]])]
    unigram = -np.log(np.bincount(train.ravel()) / train.size)[test]

    print("| Objective | Nats a token | Truth | Unigram | Distance closed |\n|---|--:|--:|--:|--:|")
    failed = []
    for name in args.objectives:
        with tempfile.TemporaryDirectory() as folder:
            np.save(rows := f"{folder}/rows.npy", train)
            quiet = {"eval.every": 0, "eval.tokens": 0, "eval.samples": 0}
            settings = quiet | {"data.path": rows, "train.steps": 2000}
            langflow_jax.train(f"quickstart:{name}", f"{folder}/run", settings)
            figure = langflow_jax.load(f"{folder}/run").score(
                test, steps=None if name == "ar" else 32
            )
        start = int(OBJECTIVES[name].left_to_right)
        best, worst = truth[:, start:].mean(), unigram[:, start:].mean()
        closed = (worst - figure.nll) / (worst - best)
        cells = (
            f"{figure.nll:.3f} ± {figure.mc_stderr:.3f} | {best:.3f} | {worst:.3f} | {closed:.0%}"
        )
        print(f"| `{name}` | {cells} |", flush=True)
        if closed < 0.5 or figure.nll < best - 3 * figure.stderr:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
