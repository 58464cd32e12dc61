"""Embeddings that come from a corpus's counts alone. They are computed once, on the host."""

import numpy as np
from jaxtyping import Float, Int

Table = Float[np.ndarray, "states width"]


def log_unigram(rows: Int[np.ndarray, "rows length"], states: int) -> Float[np.ndarray, " states"]:
    """The log frequency of each state, over the uniform one. Each count has ½ added."""
    counts = np.bincount(rows[rows >= 0], minlength=states) + 0.5
    return np.log(counts / counts.mean()).astype(np.float32)


def context_embeddings(
    rows: Int[np.ndarray, "rows length"], states: int, width: int, jitter: float = 0.3
) -> Table:
    """Unit vectors that are near each other if the same tokens precede and follow their tokens.

    They are the principal components of √p(next | token) and √p(previous | token), so distances
    follow Hellinger's. A random part of length `jitter` keeps interchangeable tokens apart, and
    is all there is of a token that never occurs. Padding in `rows` is −1.
    """
    from scipy import sparse

    first, second = rows[:, :-1].ravel(), rows[:, 1:].ravel()
    first, second = first[second >= 0], second[second >= 0]
    pairs = sparse.csr_array((np.ones(len(first)), (first, second)), (states, states))
    sides = [counts / (counts.sum(1)[:, None] + 1) for counts in (pairs, pairs.T)]
    counts = np.bincount(np.r_[first, second], minlength=states)
    roots = sparse.hstack(sides, format="csr").sqrt()[counts > 0]

    rng = np.random.default_rng(0)
    components = _principal_components(roots, width, rng)
    table = np.zeros((states, width))
    table[counts > 0, : components.shape[1]] = _unit(components)
    # A few occurrences say little about a token's contexts, so rare tokens spread out more.
    table *= (counts / (counts + 4))[:, None]
    return _unit(table + jitter * rng.normal(size=table.shape) / np.sqrt(width)).astype(np.float32)


def gumbel_of(table: Table, ids: Int[np.ndarray, " tokens"]) -> tuple[float, float]:
    """The Gumbel's μ and β for the cross-entropy of these tokens, each from its own z alone.

    They come from the mean and the deviation of the γ at which that cross-entropy is gained.
    """
    from scipy.special import logsumexp

    rng, gammas = np.random.default_rng(0), np.linspace(-14, 10, 25)
    known, counts = np.unique(ids, return_counts=True)
    table, prior = table[known].astype(np.float32), np.log(counts).astype(np.float32)
    x = rng.choice(len(known), 512, p=counts / counts.sum())
    signal, noise = table[x] @ table.T, np.float32(rng.normal(size=table[x].shape)) @ table.T

    def cross_entropy(snr: float) -> float:
        logits = snr * signal + snr**0.5 * noise + prior
        return float(np.mean(logsumexp(logits, 1) - logits[np.arange(len(x)), x]))

    gained = np.diff([cross_entropy(float(np.exp(-gamma))) for gamma in gammas]).clip(1e-9)
    middles = (gammas[1:] + gammas[:-1]) / 2
    mean = np.average(middles, weights=gained)
    scale = np.sqrt(6 * np.average((middles - mean) ** 2, weights=gained)) / np.pi
    return float(mean - np.euler_gamma * scale), float(scale)


def _unit(table: np.ndarray) -> np.ndarray:
    return table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12)


def _principal_components(matrix: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """U·√S for the centred matrix, by a randomised SVD, which keeps the matrix sparse."""
    mean, basis = matrix.mean(0), rng.normal(size=(matrix.shape[0], count + 16))
    for _ in range(6):
        image = matrix.T @ basis - np.outer(mean, basis.sum(0))
        basis, _ = np.linalg.qr(matrix @ image - mean @ image)
    image = matrix.T @ basis - np.outer(mean, basis.sum(0))
    squares, turn = np.linalg.eigh(image.T @ image)
    return (basis @ turn * np.maximum(squares, 0) ** 0.25)[:, ::-1][:, :count]
