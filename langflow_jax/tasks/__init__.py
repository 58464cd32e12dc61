"""Generated prompts whose answers can be checked. `data.path=task:NAME` names one."""

from langflow_jax import plugins, schema
from langflow_jax.errors import UserError, require
from langflow_jax.tasks import countdown, star, strings, sudoku
from langflow_jax.tasks.base import Task

__all__ = ["PREFIX", "Task", "countdown", "find_task", "star", "strings", "sudoku"]

PREFIX = "task:"


def find_task(source: str) -> Task | None:
    """The task of `task:NAME` or `task:NAME:KEY=VALUE,…`, and None for any other source."""
    if not source.startswith(PREFIX):
        return None
    name, _, rest = source.removeprefix(PREFIX).partition(":")
    cls, words = plugins.find("task", name), rest.split(",") if rest else []
    settings = dict(word.partition("=")[::2] for word in words)
    require(len(settings) == len(words), f"{source} gives a setting twice. Give each once.")
    for key in settings.keys() - schema.fields(cls).keys():
        raise UserError(
            f"The task {name} has no setting {key!r}; it has {', '.join(schema.fields(cls))}."
        )
    return schema.from_dict(cls, settings, name)
