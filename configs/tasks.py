"""The quick start's settings on a generated task, which a laptop learns in a few minutes.

`--config.data.path=task:NAME` chooses another. `data.length` must hold a prompt and its response.
"""

from ml_collections import ConfigDict

from langflow_jax.config import read_config
from langflow_jax.objectives import family


def get_config(objective: str = "langflow_plus") -> ConfigDict:
    config = read_config("quickstart", objective)
    config.data.update(path="task:sudoku:size=4", tokenizer="chars", length=40)
    config.train.update(steps=2000, batch_size=32)
    config.eval.update(every=1000, sample_steps=32, prompts=256)
    if family(objective) == "langflow_plus":
        config.method.update(self_conditioning=0.5, noise_spread=6.0)
    return config
