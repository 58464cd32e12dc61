"""The config that a command trains with: a new run's as given, or else the run's own, as changed.

A key of a run keeps its value unless the user changes it, with an override or in a file of their
own. So the run records what that file said, to tell a change from a line that was overridden.
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from langflow_jax import distributed, settings
from langflow_jax.config import Config, ConfigFile, override
from langflow_jax.data.arrays import is_stream
from langflow_jax.data.gathering import require_apart
from langflow_jax.errors import require
from langflow_jax.options import refuse_idle
from langflow_jax.training.workdir import Workdir, config_of

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Settled:
    config: Config
    data_keys: list[str]
    """The settings of `data` that the user has chosen, which the source must therefore follow."""
    source: dict[str, Any]
    """For `run.json`: the shipped config's `name`, and what a user's own file has `stated`."""


def settle(file: ConfigFile, overrides: Mapping[str, Any], workdir: Workdir) -> Settled:
    """Refuses what can be refused before the data is opened."""
    record = distributed.on_first(workdir.continued)
    source = {"name": file.name, "stated": file.stated}
    if record:
        earlier = record.get("source", {"name": "", "stated": {}})
        source = {"name": earlier["name"] or file.name, "stated": earlier["stated"] | file.stated}
        config, given = _continued(config_of(record), earlier, file, overrides, workdir)
    else:
        config, given = override(file.values, overrides), file.given(overrides)
        with distributed.together():
            require_apart(config.data, workdir.path, workdir.names())
    refuse_idle(given, config.idle())
    data_keys = [key.removeprefix("data.") for key in given if key.startswith("data.")]
    named = workdir.has_tokenizer() if record else "data.tokenizer" in file.stated
    if named and is_stream(config.data):
        data_keys.append("tokenizer")  # Ids have one only by the user's word.
    return Settled(config, data_keys, source)


def _continued(
    run: Config, earlier: dict, file: ConfigFile, overrides: Mapping[str, Any], workdir: Workdir
) -> tuple[Config, list[str]]:
    """The run's config with the user's changes, and the keys that those are."""
    objective = file.values.get("objective", "langflow")
    require(
        objective == run.method.name,
        workdir.another_run([f"objective is {run.method.name!r} there, not {objective!r}"]),
    )
    require(
        not file.name or earlier["name"] in ("", file.name),
        workdir.another_run([f"its config is {earlier['name']}, not {file.name}"]),
    )
    edited = {key: x for key, x in file.stated.items() if earlier["stated"].get(key, ...) != x}
    config = override(run.to_dict(), edited | dict(overrides))
    workdir.check_settings(run, config)
    old, new = (settings.flatten(each.to_dict()) for each in (run, config))
    named = settings.flatten(Config.from_dict(file.values).to_dict())
    if kept := [key for key in new if key not in overrides and new[key] != named[key]]:
        log.info("Keeping the run's %s.", ", ".join(f"{key}={new[key]}" for key in kept))
    return config, [key for key in overrides if old[key] != new[key]]
