"""A module's arrays as one flat dictionary, and the role that each parameter has in training."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, Literal, TypeVar, get_args

import jax
from flax import nnx
from jaxtyping import Array

from langflow_jax.errors import require

Module = TypeVar("Module", bound=nnx.Module)

Weights = dict[str, Array]
"""Arrays by dotted name, such as `backbone.blocks.0.qkv.kernel`."""
Role = Literal["hidden", "matrix", "vector", "schedule"]
"""A block's matrix, for Muon; another matrix; a gain or bias; or part of a noise schedule."""


class Buffer(nnx.Variable):
    """An array that is stored with a model but is not trained, and so has no EMA."""


class Inherited(Buffer):
    """A buffer that the parameters depend on, which `train.init_from` takes along."""


def _dotted(path: tuple) -> str:
    return ".".join(map(str, path))


def named(module: nnx.Module, kind: type = nnx.Variable) -> dict[str, Any]:
    """The values of the module's variables of one kind."""
    flat = nnx.to_flat_state(nnx.state(module, kind))
    return {_dotted(path): variable.get_value() for path, variable in flat}


class Skeleton(Generic[Module]):
    """A module's structure and shapes, found without making any array."""

    def __init__(self, build: Callable[[], Module]) -> None:
        self.graph, self.state = jax.eval_shape(lambda: nnx.split(build()))
        self.shapes: dict[str, Any] = {}
        for path, x in nnx.to_flat_state(self.state):
            require(
                isinstance(x, nnx.Param | Buffer),
                f"{_dotted(path)} is neither an nnx.Param nor a Buffer, so it cannot be stored. "
                "Wrap an array in one of those, and take randomness from the rows' keys.",
            )
            self.shapes[_dotted(path)] = jax.ShapeDtypeStruct(x.shape, x.dtype)

    def bind(self, weights: Mapping[str, Any]) -> Module:
        """A new module that holds these arrays."""
        filled = nnx.map_state(lambda path, x: x.replace(weights[_dotted(path)]), self.state)
        return nnx.merge(self.graph, filled)


def roles(module: nnx.Module) -> dict[str, Role]:
    """Each parameter's role: its own `role`, or that of the nearest module above it with one.

    So whatever a block's matrices are called, they are `hidden`.
    """
    declared, found = {}, {}
    for path, node in nnx.iter_graph(module):
        if role := getattr(node, "role", "matrix" if isinstance(node, nnx.Embed) else None):
            require(
                role in get_args(Role),
                f"{_dotted(path)} has the role {role!r}; choose from {', '.join(get_args(Role))}.",
            )
            declared[path] = role
    for path, param in nnx.to_flat_state(nnx.state(module, nnx.Param)):
        above = (path[:size] for size in range(len(path), -1, -1))
        role = next((declared[x] for x in above if x in declared), "matrix")
        found[_dotted(path)] = role if role == "schedule" or len(param.shape) > 1 else "vector"
    return found  # type: ignore[return-value]


def check_shapes(expected: Mapping[str, tuple], weights: Mapping[str, Any], source: object) -> None:
    """Raises a `UserError` that lists the missing, unknown and misshapen arrays."""
    problems = [f"{name} is missing" for name in expected if name not in weights]
    problems += [f"{name} is not part of the model" for name in weights if name not in expected]
    problems += [
        f"{name} has shape {tuple(weights[name].shape)}, not {shape}"
        for name, shape in expected.items()
        if name in weights and tuple(weights[name].shape) != shape
    ]
    more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
    require(
        not problems,
        f"The weights in {source} do not fit the model: {'; '.join(problems[:4])}{more}. "
        "Use the configuration that they were saved with.",
    )
