"""The config with which the trainer distils a given teacher."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from langflow_jax.checkpoint import Checkpoint
from langflow_jax.config import Config, ConfigFile
from langflow_jax.discrete import duality
from langflow_jax.errors import require
from langflow_jax.objectives import STUDENTS


def student_config(teacher: Checkpoint, run: Config | None) -> ConfigFile:
    """The teacher's network and data, with the student's objective, length of training and rates.

    `run` is the config that trained the teacher, if it was trained here.
    """
    blueprint, source = teacher.blueprint, teacher.origin["checkpoint"]
    name = f"{blueprint.objective.name}_distilled"
    teachers = ", ".join(student.removesuffix("_distilled") for student in STUDENTS)
    require(name in STUDENTS, f"{source} is {blueprint.objective.name}; only {teachers} distil.")
    values = (run or Config.from_dict({"train": {"batch_size": 128}})).to_dict()
    values |= {"objective": name, "model": dataclasses.asdict(blueprint.network)}
    values["method"] = dataclasses.asdict(blueprint.objective)  # type: ignore[call-overload]
    values["method"]["student_calls"] = 4
    if run is None:
        values["data"] |= teacher.reading | {"length": blueprint.alphabet.length}
        if teacher.tokenizer:
            values["data"]["tokenizer"] = teacher.tokenizer.name
        else:
            values["data"]["vocab_size"] = blueprint.alphabet.size

    # A fifth of the teacher's rates, which at the published size is DUO's 6·10⁻⁵.
    rates = {rate: values["optimizer"][rate] / 5 for rate in ("rate", "muon_rate")}
    steps = min(-(-values["train"]["steps"] // 2), 50_000)
    values["optimizer"] |= rates | {
        "warmup_steps": values["optimizer"]["warmup_steps"] // 5,
        "average_decay": 0.999,
    }
    values["train"] |= {"steps": steps, "init_from": source, "accumulation": 0}
    if "round_steps" in vars(STUDENTS[name]()):
        values["method"] |= {
            "round_steps": max(steps // 5, 1),
            **_gamma_range(blueprint.alphabet.size),
        }
    else:
        values["eval"]["tokens"] = 0
    return ConfigFile(Config.from_dict(values).to_dict(), stated={"train.init_from": source})


def _gamma_range(states: int) -> dict[str, float]:
    """DUO's range for a large vocabulary. For a small one, where α falls from 0.995 to 0.02."""
    if states > 10_000:
        return {"gamma_low": -4.0, "gamma_high": -1.0}
    gammas = np.linspace(8, -5, 131)
    low, high = np.interp([0.995, 0.02], duality.survival(jnp.asarray(gammas), states), gammas)
    return {"gamma_low": round(low, 2), "gamma_high": round(high, 2)}
