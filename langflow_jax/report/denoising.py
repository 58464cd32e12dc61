"""One sample as it takes shape, laid out so that each position keeps its column."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from langflow_jax.data import Tokenizer
from langflow_jax.model import Model
from langflow_jax.report.cells import printable
from langflow_jax.sampling import generate

FRAMES, TOKENS = 11, 128
"""The most that are shown."""


class Frame(NamedTuple):
    label: str
    stretches: list[tuple[str, str]]
    """Text, and its state: `open` (undecided), `guess` (it will change) or `final`."""


def denoising(model: Model, calls: int) -> list[Frame]:
    how = generate.choose(model.spec, steps=calls)
    templates = model.rows().templates if model.layout else None
    trace = generate.trajectories(model.runner(), 1, how, 0, templates).tokens[0]
    return lay_out(trace, model.tokenizer)


def lay_out(trace: Int[np.ndarray, "frames length"], tokenizer: Tokenizer | None) -> list[Frame]:
    numbers = np.unique(np.linspace(0, len(trace) - 1, FRAMES).round().astype(int))
    shown = trace[numbers, :TOKENS]
    pieces = [[_piece(token, tokenizer) for token in row] for row in shown.tolist()]
    widths = [max(map(len, column)) for column in zip(*pieces, strict=True)]
    states = np.select([shown < 0, shown == shown[-1]], ["open", "final"], "guess").tolist()
    frames = []
    for number, row, state in zip(numbers, pieces, states, strict=True):
        runs = itertools.groupby(
            zip(map(str.ljust, row, widths), state, strict=True), lambda x: x[1]
        )
        stretches = [("".join(text for text, _ in run), name) for name, run in runs]
        frames.append(Frame("sample" if number == numbers[-1] else f"call {number + 1}", stretches))
    return frames


def _piece(token: int, tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return "· " if token < 0 else f"{token} "
    if not 0 <= token < tokenizer.vocab_size:
        return "·"
    if token in (tokenizer.bos_id, tokenizer.eos_id):
        return "¶"
    # Whether a token starts with a space shows only after another one.
    before = tokenizer.encode(["a"])[0].tolist()
    return printable(tokenizer.decode([*before, token]).removeprefix(tokenizer.decode(before)))
