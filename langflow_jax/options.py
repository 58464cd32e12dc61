"""An option that would do nothing is an error, and not a surprise.

Whatever takes options says which of them are idle, and why. Only those that the user gave are
refused, since a default or a shipped config serves many cases.
"""

from collections.abc import Iterable, Mapping

from langflow_jax.errors import UserError

Idle = Mapping[str, str]
"""For each option that does nothing here, the end of the sentence "It has no effect …"."""


class IdleOption(UserError):
    """Names the option, for a caller that has another use for it."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def idle_if(condition: object, names: str | Iterable[str], reason: str) -> dict[str, str]:
    """A string of names is split at its spaces."""
    names = names.split() if isinstance(names, str) else names
    return dict.fromkeys(names, reason) if condition else {}


def refuse_idle(given: Iterable[str], idle: Idle, prefix: str = "") -> None:
    """`prefix` is `--` for flags, or a config's section, such as `data.`."""
    for name in given:
        if name in idle:
            spelt = name.replace("_", "-") if prefix == "--" else name
            raise IdleOption(f"{prefix}{spelt} has no effect {idle[name]}. Leave it out.", name)
