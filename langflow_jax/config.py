"""From the ml-collections file that a user edits to the typed settings that the code reads."""

import dataclasses
import inspect
import math
import runpy
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from ml_collections import ConfigDict, FieldReference

from langflow_jax import limits, schema
from langflow_jax.data import DataConfig
from langflow_jax.data.corpus import holds_pairs
from langflow_jax.errors import UserError, require
from langflow_jax.models.base import Vocabulary
from langflow_jax.nn.transformer import TransformerConfig
from langflow_jax.nn.weights import roles
from langflow_jax.objectives import make_objective
from langflow_jax.objectives.base import Objective
from langflow_jax.options import Idle, idle_if, refuse_idle
from langflow_jax.parallel.sharding import MeshConfig
from langflow_jax.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The `train` section of a config. An interval of 0 means never."""

    steps: int = 1_000_000
    """Updates in all. Raising it continues a finished run."""
    batch_size: int = 512
    """Rows in an update, over all devices."""
    accumulation: int = 0
    """Gradient accumulation: the parts that a batch is processed in. 0: as memory needs."""
    init_from: str = ""
    """A checkpoint whose weights start the run."""
    log_every: int = 100
    """Steps between lines of `metrics.jsonl`."""
    checkpoint_every: int = 10_000
    """Steps between checkpoints. The last step is always saved."""
    checkpoint_minutes: float = 15.0
    """The longest time between checkpoints."""
    keep: int = 3
    """How many of the latest checkpoints are kept."""
    keep_every: int = 0
    """Checkpoints at multiples of this step are saved and kept for good."""
    profile_from: int = 0
    """The first step of a profile for TensorBoard. 0 takes none."""
    profile_steps: int = 5
    """Steps in that profile."""
    wandb: str = ""
    """A Weights & Biases `PROJECT` or `ENTITY/PROJECT` that also gets the records."""

    def __post_init__(self) -> None:
        positive = "steps", "batch_size", "keep", "profile_steps"
        schema.check(self, "train", *positive)


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The `optimizer` section of a config."""

    rate: float = 3e-4
    """Adam's peak learning rate."""
    muon_rate: float = 0.0
    """If positive, Muon trains the blocks' matrices instead, at this peak learning rate."""
    schedule_rate: float = 3e-4
    """The peak learning rate of a learned noise schedule's own parameters."""
    warmup_steps: int = 2500
    """Steps over which the learning rates rise from 0."""
    decay: Literal["none", "cosine", "linear", "wsd"] = "none"
    """Learning-rate decay: `none`, `cosine`, `linear`, or `wsd` for warm-up-stable-decay."""
    decay_steps: int = 0
    """The step at which the decay ends. 0: the `train.steps` with which decay is first on."""
    decay_floor: float = 0.01
    """The learning rate from then on, as a share of the peak."""
    cooldown: float = 0.2
    """For `wsd`: the last share of those steps, over which the rate falls linearly."""
    beta1: float = 0.9
    """Decay of Adam's first moment."""
    beta2: float = 0.999
    """Decay of Adam's second moment."""
    weight_decay: float = 0.0
    """AdamW's decoupled weight decay, of matrices only."""
    clip: float = 1.0
    """The largest norm of the network's gradient. 0 does not clip."""
    average_decay: float = 0.9999
    """The decay of the weights' EMA, which at update n is min(this, (1 + n)/(10 + n))."""
    time_rate: float = 0.0
    """If positive, a cap on the time embedding's learning rate. Its units die at a high one."""

    def __post_init__(self) -> None:
        schema.check(self, "optimizer", "rate", "cooldown")
        for name in ("beta1", "beta2", "average_decay", "decay_floor"):
            require(getattr(self, name) < 1, f"optimizer.{name} must be below 1.")
        require(self.cooldown <= 1, "optimizer.cooldown is a share of the steps: at most 1.")
        require(
            self.decay == "none" or not 0 < self.decay_steps <= self.warmup_steps,
            f"The decay would end at step {self.decay_steps}, within the warm-up. Lower "
            f"optimizer.warmup_steps={self.warmup_steps}, or raise optimizer.decay_steps.",
        )

    @property
    def decay_from(self) -> float:
        """The last step before the learning rate falls."""
        if self.decay == "none":
            return math.inf
        stable = int(self.decay_steps * (1 - self.cooldown) + 1e-6) if self.decay == "wsd" else 0
        return max(self.warmup_steps, min(stable, self.decay_steps - 1))


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """The `eval` section of a config: what the trainer measures on held-out rows."""

    every: int = 10_000
    """Steps between evaluations. The last step is always evaluated."""
    tokens: int = 524_288
    """About how many held-out tokens are scored. 0 scores none."""
    draws: int = 8
    """Draws of noise for each row."""
    samples: int = 4
    """Samples that are logged."""
    sample_steps: int = 128
    """Network calls (NFE) for those samples, and for responses."""
    prompts: int = 256
    """For pairs: the held-out prompts whose responses give an accuracy. 0 gives none."""

    def __post_init__(self) -> None:
        schema.check(self, "eval", "draws", "sample_steps")


SECTIONS: dict[str, type] = {
    "model": TransformerConfig,
    "data": DataConfig,
    "train": TrainConfig,
    "optimizer": OptimizerConfig,
    "eval": EvalConfig,
    "mesh": MeshConfig,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that defines a run."""

    seed: int
    method: Objective
    model: TransformerConfig
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig
    eval: EvalConfig
    mesh: MeshConfig
    origin: "tuple[ConfigFile, frozenset[str]] | None" = dataclasses.field(
        default=None, compare=False, repr=False
    )
    """From `load_config`: the file, and the keys that were overridden."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """Validates nested settings. Keys that are left out keep their defaults."""
        known = ["seed", "objective", "method", *SECTIONS]
        for key in values:
            if key not in known:
                raise schema.unknown_key(key, known)
        seed = schema.convert("seed", values.get("seed", 0), int)
        limits.check_seed(seed)
        typed: dict[str, Any] = {
            name: schema.from_dict(section, values.get(name, {}), name)
            for name, section in SECTIONS.items()
        }
        method = make_objective(values.get("objective", "langflow"), values.get("method", {}))
        return cls(seed, method, **typed)

    def to_dict(self) -> dict[str, Any]:
        sections = {name: schema.to_dict(getattr(self, name)) for name in SECTIONS}
        sections = {"method": self.method.settings()} | sections
        return {"objective": self.method.name, "seed": self.seed, **sections}

    def as_given(self) -> tuple["ConfigFile", dict[str, Any]]:
        """The file and the overrides that make it, or else a file that sets every key."""
        flat = schema.flatten(self.to_dict())
        objective = flat.pop("objective")
        if not self.origin or self.origin[0].values["objective"] != objective:
            return ConfigFile(self.to_dict(), "", flat, by_hand=False), {}
        file, keys = self.origin
        read = schema.flatten(file.values)
        return file, {key: x for key, x in flat.items() if key in keys or x != read[key]}

    def _has_schedule(self) -> bool:
        spec = ModelSpec(self.method, self.model, Vocabulary(256, self.data.length))
        return "schedule" in roles(spec.abstract).values()

    def idle(self, given: Collection[str]) -> Idle:
        """The keys that do nothing beside the others' values. The data's depend on its source."""
        rate, decay = "optimizer.schedule_rate", self.optimizer.decay
        unscheduled = rate in given and not self._has_schedule()
        unsampled = "eval.sample_steps" in given and not self.eval.samples
        unsampled = unsampled and not (self.eval.prompts and holds_pairs(self.data))
        return {
            **idle_if(unscheduled, rate, f"on {self.method.name}, which learns no noise schedule"),
            **self.method.idle(),
            **idle_if(
                decay == "none", "optimizer.decay_steps optimizer.decay_floor", "without decay"
            ),
            **idle_if(decay != "wsd", "optimizer.cooldown", "without optimizer.decay=wsd"),
            **idle_if(not self.train.profile_from, "train.profile_steps", "without profile_from"),
            **idle_if(not self.eval.tokens, "eval.draws", "with eval.tokens=0"),
            **idle_if(unsampled, "eval.sample_steps", "with eval.samples=0"),
        }


class _Default(FieldReference):
    """A value that this package chose, and that remembers whether a config file has set it."""

    def __init__(self, value: Any) -> None:
        super().__init__(value, object if value is None else None)
        self.stated = False

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.stated = True


def _as_defaults(values: Mapping[str, Any]) -> ConfigDict:
    wrap = {key: _as_defaults if isinstance(x, Mapping) else _Default for key, x in values.items()}
    return ConfigDict({key: wrap[key](x) for key, x in values.items()}).lock()


def _stated(config: ConfigDict, prefix: str = "") -> Iterator[str]:
    for key, value in config.items(preserve_field_references=True):
        if isinstance(value, ConfigDict):
            yield from _stated(value, f"{prefix}{key}.")
        elif not isinstance(value, _Default) or value.stated:
            yield prefix + key


def defaults(objective: str = "langflow") -> ConfigDict:
    """Every key with its default, for a config file to change. Setting an unknown one fails."""
    return _as_defaults(Config.from_dict({"objective": objective}).to_dict())


def shipped_configs() -> dict[str, Path]:
    """The config files that come with the package, by name."""
    installed = Path(__file__).parent / "configs"
    folder = installed if installed.is_dir() else Path(__file__).parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def read_config(name: str, objective: str | None = None) -> ConfigDict:
    """Runs `get_config` of a shipped config or a Python file. Other config files may call this."""
    shipped = shipped_configs()
    path = shipped.get(name, Path(name))
    require(
        path.is_file() and path.suffix == ".py",
        f"There is no config {name!r}. Give a Python file, or one of {', '.join(shipped)}.",
    )
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        chooses = objective is not None and inspect.signature(get_config).parameters
        config = ConfigDict(get_config(objective) if chooses else get_config())
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{path} must define get_config(), which returns a ConfigDict, but running it gave "
            f"{type(error).__name__}: {error}"
        ) from error
    require(
        objective in (None, config.get("objective", "langflow")),
        f"{path} does not let {objective!r} be chosen. Define get_config(objective='langflow') "
        "there, and start from langflow_jax.config.defaults(objective).",
    )
    return _as_defaults(config.to_dict()) if name in shipped else config


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """What `--config` names, before any override."""

    values: dict[str, Any]
    name: str = ""
    """That of a shipped config."""
    stated: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What a file of the user's own has set, by dotted key."""
    by_hand: bool = True
    """False if a program has set the keys, and may have set some that do nothing."""

    @classmethod
    def read(cls, spec: str, objective: str | None = None) -> "ConfigFile":
        """`NAME[:OBJECTIVE]` or `FILE[:OBJECTIVE]`."""
        name, colon, suffix = spec.rpartition(":")
        if not colon or Path(spec).is_file():
            name, suffix = spec, ""
        require(
            not suffix or objective in (None, suffix),
            f"The objective is given twice: {suffix} in {spec}, and objective={objective}. The "
            "first would have no effect, so leave one out.",
        )
        config = read_config(name, objective or suffix or None)
        values = Config.from_dict(config.to_dict()).to_dict()
        flat, keys = schema.flatten(values), set(_stated(config)) - {"objective"}
        stated = {key: value for key, value in flat.items() if key in keys}
        return cls(values, name if name in shipped_configs() else "", stated)

    def given(self, overrides: Mapping[str, Any]) -> list[str]:
        """The keys that must have an effect.

        A file serves several objectives, so of its keys only those about its own data count.
        """
        usual = schema.flatten({"data": dataclasses.asdict(DataConfig())})
        own = [key for key, x in self.stated.items() if usual.get(key, x) != x]
        own *= self.by_hand and "data.path" not in overrides
        return [key for key, x in overrides.items() if x != ""] + own


def read_spec(spec: str, overrides: Mapping[str, Any] | None) -> tuple[ConfigFile, dict[str, Any]]:
    """The file, for the objective that the overrides may name, and the other overrides."""
    overrides = dict(overrides or {})
    return ConfigFile.read(spec, overrides.pop("objective", None)), overrides


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> Config:
    """The config `NAME[:OBJECTIVE]` or `FILE[:OBJECTIVE]`, with dotted keys overridden."""
    file, overrides = read_spec(spec, overrides)
    refuse_idle(overrides, (config := override(file.values, overrides)).idle(overrides))
    return dataclasses.replace(config, origin=(file, frozenset(overrides)))


def override(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """The config of these nested values, with dotted keys overridden."""
    values = Config.from_dict(values).to_dict()
    known = schema.flatten(values)
    for key, value in overrides.items():
        if key not in known:
            raise schema.unknown_key(key, known)
        section, _, leaf = key.rpartition(".")
        (values[section] if section else values)[leaf] = value
    return Config.from_dict(values)
