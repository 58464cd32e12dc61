"""A transformer block, for every objective: an MLP with a squared ReLU (So et al., 2021).

langflow-jax train --plugin examples/block.py --config quickstart \
    --config.model.block=squared_relu --workdir runs/squared
"""

import jax

import langflow_jax
from langflow_jax.nn.block import Block
from langflow_jax.nn.layers import linear


@langflow_jax.register
class SquaredReLU(Block):
    """The standard block, with relu(x)² as the MLP's activation."""

    name = "squared_relu"

    def build_mlp(self, config, rngs):
        self.w1 = linear(config.width, config.hidden_width, rngs, config.compute_dtype)
        self.w2 = linear(config.hidden_width, config.width, rngs, config.compute_dtype)

    def mlp(self, x):
        return self.w2(jax.nn.relu(self.w1(x)) ** 2)
