"""Every objective lowers for a TPU pod. That checks neither Mosaic's compilation nor speed."""

import re

import pytest
from deviceless import programs

from langflow_jax.config import load_config
from langflow_jax.planning.topology import Topology, as_on_tpu


@pytest.mark.parametrize(("name", "work"), programs.every())
def test_it_lowers(name, work):
    config = load_config(f"owt:{name}", {"model.blocks": 2})
    with as_on_tpu():
        traced = programs.trace(config, work, Topology.parse("v5e-256").mesh(config.mesh))
        module = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "mhlo.num_partitions = 256 " in module
    # A TPU would round the operands of a float32 product that names no precision to bfloat16.
    products = re.findall(r"stablehlo\.dot_general .*: \(tensor<\w*f32>, tensor<\w*f32>\)", module)
    # In splash attention's gradient, JAX widens two bfloat16 arrays for one, which loses nothing.
    products = [x for x in products if not re.search(r"\[0, 1, 2\].*\[3\] x \[3\].*x64xf32>\)$", x)]
    assert [x for x in products if "HIGHEST" not in x and "algorithm" not in x] == []
    cached = work == "sample" and config.method.left_to_right
    assert ("splash_mha_fwd" in module) != cached
