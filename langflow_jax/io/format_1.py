"""What has changed in checkpoints and exports since their first format."""

import re
from typing import Any

import jax

SHAPE_OF_PLAID = ("schedule.slopes", "schedule.offsets", "schedule.heights")


def _renamed(tree: Any, old: str, new: str) -> Any:
    if not isinstance(tree, dict):
        return tree
    pattern = rf"^(teacher\.)?{old}(?=[._]kernel$)"
    return {re.sub(pattern, rf"\1{new}", key): _renamed(x, old, new) for key, x in tree.items()}


def old_names(tree: dict[str, Any]) -> dict[str, Any]:
    return _renamed(tree, "self_cond", "recall")


def new_names(tree: dict[str, Any]) -> dict[str, Any]:
    return _renamed(tree, "recall", "self_cond")


def new_state(parts: dict[str, Any], tokens: int) -> dict[str, Any]:
    """Plaid's gradient for its schedule's shape was too small by a step's count of `tokens`."""
    parts = new_names(parts)
    for moment, factor in [("mu", float(tokens)), ("nu", float(tokens) ** 2)]:
        arrays = parts["moments"].get("schedule", {}).get(moment, {})
        for name in (name for name in SHAPE_OF_PLAID if name in arrays):
            arrays[name] = jax.device_put(factor * arrays[name], arrays[name].sharding)
    return parts
