"""The largest input of each kind. They lie well above real use, and catch a slip before it costs.

`docs/limits.md` states them for users.
"""

from langflow_jax.errors import require

RECORD = 2**27
"""Characters in a JSON value or in a row of a table. Plain text is streamed, and has no limit."""
VOCABULARY = 2**21
LENGTH = 2**20
"""Tokens in a row or a sample."""
STEPS = 100_000
"""Network calls for a sample, and a bound's intervals or draws."""
SAMPLES = 10**7
PROBLEMS = 10**9
"""Of a generated task."""
EDITS = 10_000
"""Rewrites of a text, or points between two, which are all held in memory."""
WORKERS = 1024
CHIPS = 2**17

KEYS = {
    "model.width": 2**16,
    "model.blocks": 1024,
    "model.condition_width": 2**16,
    "data.length": LENGTH,
    "data.vocab_size": VOCABULARY,
    "train.batch_size": 2**20,
    "eval.draws": STEPS,
    "eval.samples": 10_000,
    "eval.prompts": SAMPLES,
    "eval.sample_steps": STEPS,
    "method.dimension": 2**16,
    "method.block_size": LENGTH,
    "method.neighbors": 1024,
    "method.steps": STEPS,
    "method.student_calls": 1024,
    "method.teacher_calls": STEPS,
}
"""Of config keys. Any other whole number must fit in the 32 bits that count steps."""
WHOLE_NUMBER = 2**31 - 1


def check_seed(seed: int) -> int:
    require(0 <= seed < 2**32, f"The seed must be from 0 to {2**32 - 1}, not {seed}.")
    return seed


def check_count(what: str, value: int | None, limit: int | None = None) -> None:
    """Refuses a count that is given and is not from 1 to the limit."""
    if value is not None:
        require(value > 0, f"{what} must be positive, not {value}.")
        require(
            not limit or value <= limit, f"{what} is {value:,}, over the limit of {limit or 0:,}."
        )
