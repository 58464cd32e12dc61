"""The config with which the trainer distils a given teacher."""

from langflow_jax import schema
from langflow_jax.config import Config, ConfigFile
from langflow_jax.errors import require
from langflow_jax.io.pretrained import Checkpoint
from langflow_jax.objectives import make_objective
from langflow_jax.objectives.distillation import DISTILLED, Student


def student_config(teacher: Checkpoint, run: Config | None) -> ConfigFile:
    """The teacher's network and data, with the student's objective, length of training and rates.

    `run` is the config that trained the teacher, if it was trained here.
    """
    spec, source = teacher.spec, teacher.origin["checkpoint"]
    name = spec.objective.name + DISTILLED
    require(not name.endswith(2 * DISTILLED), f"{source} is a student already. Distil its teacher.")
    student = make_objective(name, spec.objective.settings())
    assert isinstance(student, Student)
    values = (run or Config.from_dict({"train": {"batch_size": 128}})).to_dict()
    values |= {"objective": name, "model": schema.to_dict(spec.network)}
    if run is None:
        values["data"] |= teacher.reading | {"length": spec.vocabulary.length}
        if teacher.tokenizer:
            values["data"]["tokenizer"] = teacher.tokenizer.name
        else:
            values["data"]["vocab_size"] = spec.vocabulary.size

    # A fifth of the teacher's learning rates, which at the published size is DUO's 6·10⁻⁵.
    rates = {rate: values["optimizer"][rate] / 5 for rate in ("rate", "muon_rate", "time_rate")}
    steps = min(-(-values["train"]["steps"] // 2), 50_000)
    values["optimizer"] |= rates | {
        "warmup_steps": values["optimizer"]["warmup_steps"] // 5,
        "average_decay": 0.999,
        "decay_steps": 0,
    }
    values["train"] |= {"steps": steps, "init_from": source, "accumulation": 0}
    values["method"] = student.settings() | student.suggested(steps, spec.vocabulary)
    values["method"]["student_calls"] = 4
    values["eval"]["tokens"] *= bool(student.estimators)
    return ConfigFile(Config.from_dict(values).to_dict(), stated={"train.init_from": source})
