"""Everything about a model except its weights, which travel as a flat dictionary of arrays."""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, Key

from langflow_jax import settings
from langflow_jax.contexts import context_embeddings
from langflow_jax.errors import require
from langflow_jax.nn.dit import DiTConfig, Labels
from langflow_jax.nn.vocabulary import Output, tiled
from langflow_jax.objectives import objective_class
from langflow_jax.objectives.base import Alphabet, Buffer, Objective, log_unigram
from langflow_jax.sharding import whole

Weights = dict[str, Array]
"""Arrays by dotted name, such as `backbone.blocks.0.qkv.kernel`."""


def _named(state: nnx.State) -> dict[str, Any]:
    flat = nnx.to_flat_state(state)
    return {".".join(map(str, path)): variable.get_value() for path, variable in flat}


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A method, a network and an alphabet. It is hashable, so jit can take it as static."""

    objective: Objective
    network: DiTConfig
    alphabet: Alphabet

    def __post_init__(self) -> None:
        require(
            not (self.network.mix and self.objective.left_to_right),
            f"model.mix would show {self.objective.name} the tokens it must predict. Turn it off.",
        )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Blueprint":
        return cls(
            settings.from_dict(objective_class(values["objective"]), values["method"], "method"),
            settings.from_dict(DiTConfig, values["model"], "model"),
            settings.from_dict(Alphabet, values["alphabet"], "alphabet"),
        )

    def to_dict(self) -> dict[str, Any]:
        sections = {"method": self.objective, "model": self.network, "alphabet": self.alphabet}
        plain = {name: dataclasses.asdict(cast(Any, part)) for name, part in sections.items()}
        plain["alphabet"]["classes"] = list(self.alphabet.classes)
        return {"objective": self.objective.name} | plain

    def _build(self, key: Key[Array, ""]) -> nnx.Module:
        model = self.objective.build(self.network, self.alphabet, nnx.Rngs(key))
        if classes := len(self.alphabet.classes):
            model.classes = nnx.Param(jnp.zeros((classes, self.network.width), jnp.float32))
        return model

    @functools.cached_property
    def _abstract(self) -> tuple[nnx.GraphDef, nnx.State]:
        return jax.eval_shape(lambda: nnx.split(self._build(jax.random.key(0))))

    def initialise(self, key: Key[Array, ""]) -> tuple[Weights, Weights]:
        """Fresh parameters and buffers."""
        params, buffers = nnx.state(self._build(key), nnx.Param, Buffer)
        return _named(params), _named(buffers)

    def statistics(self, rows: Int[np.ndarray, "rows length"]) -> dict[str, np.ndarray]:
        """The starting values that come from a sample of training rows, whose padding is −1."""
        known, shapes = {}, self.shapes()
        if self.network.corpus_init:
            for name in {"embedding", "reading"} & set(self.parameter_names()):
                states, width = shapes[name].shape
                known[name] = 0.35 * width**0.5 * context_embeddings(rows, states, width)
            if "output.bias" in shapes:
                known["output.bias"] = log_unigram(rows, shapes["output.bias"].shape[0])
        return known | self.objective.statistics(self.alphabet, rows)

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and type of every parameter and buffer."""
        named = _named(self._abstract[1])
        return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in named.items()}

    def parameter_names(self) -> list[str]:
        """The arrays that are trained."""
        return list(_named(nnx.filter_state(self._abstract[1], nnx.Param)))

    def bind(
        self, weights: Weights, labels: Int[Array, " batch"] | None = None, guidance: float = 1.0
    ) -> Any:
        """The model that holds these parameters and buffers.

        With `labels`, it conditions each row on that class, or on none for −1.
        """
        graph, state = self._abstract
        filled = nnx.map_state(lambda path, x: x.replace(weights[".".join(map(str, path))]), state)
        model = nnx.merge(graph, filled)
        if labels is not None:
            vectors = jnp.where(labels[:, None] >= 0, whole(model.classes[...])[labels], 0)
            model.backbone.labels = Labels(
                vectors, None if guidance == 1 else jnp.float32(guidance)
            )
        return model

    def for_inference(self, weights: Weights) -> Weights:
        """The weights as the products take them. XLA would cast and pad them in every loop."""
        if self.network.compute_dtype == jnp.float32:
            return weights
        ready = dict(weights)
        for path, layer in nnx.iter_graph(nnx.merge(*self._abstract)):
            name = "".join(f"{part}." for part in path)
            if isinstance(layer, Output):
                weight = weights[f"{name}weight"].astype(self.network.compute_dtype)
                ready[f"{name}weight"] = tiled(weight)
            elif isinstance(layer, nnx.Linear) and layer.dtype:
                own = {f"{name}kernel", f"{name}bias"} & set(weights)
                ready |= {key: weights[key].astype(layer.dtype) for key in own}
        return ready

    def check(self, weights: dict[str, Any], source: object) -> None:
        """Refuses weights that are not exactly this model's, so that none is left random."""
        check_shapes({name: x.shape for name, x in self.shapes().items()}, weights, source)


def check_shapes(expected: dict[str, tuple], weights: dict[str, Any], source: object) -> None:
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
