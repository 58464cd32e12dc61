"""A small model on bytes, which learns some English in a few minutes on a laptop.

`langflow` keeps the paper's network and optimiser. Every other objective gets the settings that
shorten a small run: Muon, open gates, a mix of adjacent positions, and a start from the corpus.
"""

from ml_collections import ConfigDict

from langflow_jax.config import defaults
from langflow_jax.objectives import family, objective_class


def get_config(objective: str = "langflow_plus") -> ConfigDict:
    config, method = defaults(objective), family(objective)
    config.data.update(path="python-docs", tokenizer="bytes", length=64)
    config.model.update(width=128, blocks=2, heads=4, condition_width=64, dropout=0.0)
    config.train.update(steps=4000, batch_size=16, log_every=50, checkpoint_every=500)
    config.eval.update(every=2000, tokens=8192, draws=16, sample_steps=128, prompts=128)
    config.optimizer.schedule_rate = 1e-2

    if method == "langflow":
        config.optimizer.update(rate=2e-3, warmup_steps=100)
        config.method.ramp_steps = 2000
        return config

    mix = not objective_class(objective).left_to_right
    config.model.update(open_gates=True, mix=mix, corpus_init=True)
    config.optimizer.update(rate=1.2e-2, muon_rate=7e-3, warmup_steps=20)
    if method == "langflow_plus":
        config.method.dimension = 4
    if method == "diffusion_lm":
        config.method.update(dimension=16, last_time=0.02)
    if method in ("mdlm", "duo"):
        config.method.pair_loss = "cross_entropy"
    if method in ("duo", "d3pm_uniform"):
        config.optimizer.time_rate = 1e-3  # They cannot tell the noise level from the tokens.
    if method == "bd3lm":
        config.method.search_every = 2000
    if method == "plaid":
        config.method.ramp_steps = 0
    return config
