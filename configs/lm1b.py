"""One Billion Words, as published: the `owt` model on packed rows of 128 BERT tokens."""

from ml_collections import ConfigDict

from langflow_jax.config import defaults
from langflow_jax.objectives import family


def get_config(objective: str = "langflow") -> ConfigDict:
    config, method = defaults(objective), family(objective)
    config.data.update(path="lm1b", tokenizer="google-bert/bert-base-uncased", length=128)
    if method == "duo":
        config.method.update(curriculum_steps=500_000, gamma_low=-3.5, gamma_high=-1.75)
    if method == "bd3lm":
        # Published as the last 150k steps, after 850k of MDLM: name that run in train.init_from.
        config.train.steps = 150_000
    return config
