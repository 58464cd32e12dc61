"""9×9 Sudoku with 30 clues, under the protocol of S-FLM (arXiv 2605.11125).

Its other settings are `data.path=task:sudoku:clues=35` and `clues=40`.
"""

from ml_collections import ConfigDict

from langflow_jax.config import defaults


def get_config(objective: str = "langflow") -> ConfigDict:
    config = defaults(objective)
    config.data.update(path="task:sudoku:size=9,clues=30", tokenizer="chars", length=180)
    config.model.update(width=512, blocks=8, heads=8)
    config.train.update(steps=20_000, batch_size=256, checkpoint_every=5000)
    config.eval.update(every=5000, tokens=46_080, sample_steps=180, prompts=2000)
    if objective == "langflow":
        config.method.fit_pairs = True
    return config
