"""OpenWebText, as published: 12 blocks of width 768, and 1M steps of 512 × 1,024 GPT-2 tokens.

The defaults of `model`, `train` and `optimizer` are the published ones.
"""

from ml_collections import ConfigDict

from langflow_jax.config import defaults
from langflow_jax.objectives import family


def get_config(objective: str = "langflow") -> ConfigDict:
    config, method = defaults(objective), family(objective)
    config.data.update(path="openwebtext", tokenizer="openai-community/gpt2", length=1024)
    if method == "duo":
        config.method.update(curriculum_steps=500_000, gamma_low=-3.55, gamma_high=-1.85)
    if method == "bd3lm":
        # Published as the last 150k steps, after 850k of MDLM: name that run in train.init_from.
        config.data.packing = "unwrapped"
        config.train.steps = 150_000
    return config
