"""Everything about a model except its weights, which travel as a flat dictionary of arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, Key

from langflow_jax import plugins, schema
from langflow_jax.data.contexts import context_embeddings, log_unigram
from langflow_jax.errors import UserError, require
from langflow_jax.models.base import CorpusSample, LanguageModel, Positions, Vocabulary
from langflow_jax.models.flow import FlowModel
from langflow_jax.nn.guidance import Labelled
from langflow_jax.nn.transformer import Transformer, TransformerConfig
from langflow_jax.nn.vocabulary import Output, TokenTable, tiled
from langflow_jax.nn.weights import Buffer, Skeleton, Weights, check_shapes, named
from langflow_jax.objectives import make_objective, objective_class
from langflow_jax.objectives.base import Objective
from langflow_jax.objectives.hooks import StartsFromCorpus
from langflow_jax.parallel.batching import Work
from langflow_jax.parallel.sharding import replicate
from langflow_jax.sampling.base import Sampler

RESERVED = {"num", "steps", "sampler", "prompt", "prompts", "infill", "stop", "length", "seed"}
RESERVED |= {"batch_size"}


def registered_samplers() -> Iterator[Sampler]:
    """With their default options."""
    for cls in plugins.known("sampler").values():
        missing = ", ".join(sorted(cls.__abstractmethods__))
        require(not missing, f"The sampler {cls.name} must define {missing}.")
        for name in RESERVED & schema.fields(cls).keys():
            raise UserError(f"Every sampler is given `{name}`. Rename that field of {cls.name}.")
        yield schema.from_dict(cls, {}, cls.name)


def every_sampler() -> Iterator[tuple[str, Sampler]]:
    """Each objective's name with each of its own samplers, and then the registered ones."""
    for name in plugins.known("objective"):
        yield from ((name, sampler) for sampler in make_objective(name, {}).samplers)
    yield from (("", sampler) for sampler in registered_samplers())


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A method, a network and a vocabulary. It is hashable, so jit can take it as static."""

    objective: Objective
    network: TransformerConfig
    vocabulary: Vocabulary

    def __post_init__(self) -> None:
        name, network = self.objective.name, self.network
        require(
            not (network.mix and self.objective.left_to_right),
            f"model.mix would show {name} the tokens it must predict. Turn it off.",
        )
        self.check_length(self.vocabulary.length)
        require(
            not network.tie_head or any(x.weight is None for _, x in self._layers(Output)),
            f"{name} has no table as wide as model.width for its head. Leave out model.tie_head.",
        )

    def check_length(self, length: int) -> None:
        require(
            not 0 < self.network.learned_positions < length,
            f"Rows of {length} tokens are longer than the {self.network.learned_positions} of "
            "model.learned_positions.",
        )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ModelSpec":
        return cls(
            make_objective(values["objective"], values["method"]),
            schema.from_dict(TransformerConfig, values["model"], "model"),
            schema.from_dict(Vocabulary, values["alphabet"], "alphabet"),
        )

    def to_dict(self) -> dict[str, Any]:
        """As files store it, in which the vocabulary's key is `alphabet`."""
        vocabulary = dataclasses.asdict(self.vocabulary)
        classes = objective_class(self.objective.name), self.network.block_class
        return {
            "objective": self.objective.name,
            "method": self.objective.settings(),
            "model": schema.to_dict(self.network),
            "alphabet": vocabulary | {key: list(vocabulary[key]) for key in ("classes", "lengths")},
            "plugins": plugins.origins(*classes),
        }

    def _build(self, key: Key[Array, ""]) -> LanguageModel:
        model = self.objective.build(self.network, self.vocabulary, rngs := nnx.Rngs(key))
        require(
            isinstance(model, LanguageModel) and hasattr(model, "backbone"),
            f"{self.objective.name}'s model must extend LanguageModel, and set its `backbone`.",
        )
        if isinstance(model, FlowModel):
            model.latent_width = model.table().shape[1]
        model.paired = self.vocabulary.paired
        if model.paired and not model.marks_given:
            model.expect_given(rngs)
        if classes := len(self.vocabulary.classes):
            model.classes = nnx.Param(jnp.zeros((classes, self.network.width), jnp.float32))
        return model

    @functools.cached_property
    def _skeleton(self) -> Skeleton[LanguageModel]:
        return Skeleton(lambda: self._build(jax.random.key(0)))

    @functools.cached_property
    def abstract(self) -> LanguageModel:
        """The model with shapes in place of arrays, to ask about its structure."""
        return self.bind(self.shapes())

    def _layers(self, kind: type) -> list[tuple[str, Any]]:
        nodes = (pair for pair in nnx.iter_graph(self.abstract) if isinstance(pair[1], kind))
        return [(".".join(map(str, path)), node) for path, node in nodes]

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and type of every parameter and buffer."""
        return dict(self._skeleton.shapes)

    def names(self, kind: type = nnx.Param) -> list[str]:
        """Of the variables of one kind: by default those that are trained."""
        return list(named(self.abstract, kind))

    def initialise(self, key: Key[Array, ""]) -> tuple[Weights, Weights]:
        """Fresh parameters and buffers."""
        model = self._build(key)
        return named(model, nnx.Param), named(model, Buffer)

    def bind(
        self,
        weights: Mapping[str, Any],
        labels: Int[Array, " batch"] | None = None,
        guidance: float = 1.0,
        given: Positions | None = None,
        real: Positions | None = None,
    ) -> LanguageModel:
        """The model that holds these parameters and buffers.

        With `labels`, it conditions each row on that class, or on none for −1. With `given` or
        `real`, it is for rows with those prompts, or with padding where that is false.
        """
        model = self._skeleton.bind(weights)
        if given is not None and model.marks_given:
            model.mark(given)
        if real is not None and isinstance(model.backbone, Transformer):
            model.backbone.real = nnx.data(real)
        if labels is not None and isinstance(model.backbone, Transformer):
            vectors = jnp.where(labels[:, None] >= 0, replicate(model.classes[...])[labels], 0)
            model.backbone = Labelled(model.backbone, vectors, guidance)
        return model

    def changed(
        self, weights: Mapping[str, Any], hook: Callable, *arguments: Any
    ) -> dict[str, Any]:
        """The new values of the variables that `hook(model, *arguments)` sets."""
        hook(model := self.bind(weights), *arguments)
        new = {name: x for name, x in named(model).items() if x is not weights[name]}
        check_shapes({name: weights[name].shape for name in new}, new, hook.__qualname__)
        return {name: x.astype(weights[name].dtype) for name, x in new.items()}

    def statistics(self, rows: CorpusSample) -> dict[str, np.ndarray]:
        """The starting values that come from a sample of training rows."""

        def start(model: LanguageModel) -> None:
            for _, node in nnx.iter_graph(model) if self.network.corpus_init else ():
                if isinstance(node, TokenTable):
                    states, width = node.shape
                    node.set_value(0.35 * width**0.5 * context_embeddings(rows, states, width))
                elif isinstance(node, Output):
                    node.bias.set_value(log_unigram(rows, node.bias.shape[0]))
            if isinstance(self.objective, StartsFromCorpus):
                self.objective.start_from_corpus(model, rows)

        return jax.device_get(self.changed(self.shapes(), start))

    def for_inference(self, weights: Weights) -> Weights:
        """The weights as the products take them. XLA would cast and pad them in every loop."""
        dtype, ready = self.network.compute_dtype, dict(weights)
        if dtype == jnp.float32:
            return weights
        for name, layer in self._layers(Output):
            if layer.weight is not None:
                ready[f"{name}.weight"] = tiled(weights[f"{name}.weight"].astype(dtype))
        for name, layer in self._layers(nnx.Linear):
            own = {f"{name}.kernel", f"{name}.bias"} & set(weights) if layer.dtype else ()
            ready |= {key: weights[key].astype(layer.dtype) for key in own}
        return ready

    def check(self, weights: dict[str, Any], source: object) -> None:
        """Refuses weights that are not exactly this model's, so that none is left random."""
        check_shapes({name: x.shape for name, x in self.shapes().items()}, weights, source)

    def samplers(self) -> dict[str, Sampler]:
        """The objective's own, and the registered ones that suit its model."""
        found = {sampler.name: sampler for sampler in self.objective.samplers}
        for sampler in registered_samplers():
            if isinstance(self.abstract, sampler.model_type):
                require(
                    type(found.setdefault(sampler.name, sampler)) is type(sampler),
                    f"{self.objective.name} has its own sampler {sampler.name!r}. Give "
                    f"{type(sampler).__name__} another name.",
                )
        return found

    def learns_given(self) -> bool:
        """Whether training shows it clean tokens as such, without which they give no bound."""
        model = self.abstract
        taught = self.vocabulary.paired or bool(model.latent_width and model.reads_given)
        return taught or self.objective.left_to_right or model.mask_id is not None

    def monitor(self) -> str | None:
        """The estimator that is cheap enough to run during training."""
        estimators = self.objective.estimators
        return min(estimators, key=lambda name: estimators[name].discretised, default=None)

    def tokens_at_once(self, memory: int | None, work: Work) -> int:
        """What one device takes: what a CPU caches well, or an accelerator's `memory` holds."""
        if not memory:
            # A left-to-right sampler works on a few tokens of each row at a time.
            return 32768 if work != "scoring" and self.objective.left_to_right else 2048
        # Scoring and steering store activations, and plain sampling at most a key-value cache.
        each = (48 if work == "sampling" else 320) * self.network.width * self.network.blocks
        return min(memory // each, 2**17)
