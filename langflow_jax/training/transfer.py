"""`train.init_from`: which of a checkpoint's arrays start a new run."""

import logging

import numpy as np

from langflow_jax.checkpoint import Checkpoint
from langflow_jax.data import Tokenizer
from langflow_jax.errors import require
from langflow_jax.objectives.blueprint import Blueprint, check_shapes

log = logging.getLogger(__name__)


def weights_for(
    blueprint: Blueprint, tokenizer: Tokenizer | None, source: Checkpoint
) -> dict[str, np.ndarray]:
    """The source's parameters, each of which must have a place of its shape in the new model.

    The backbones must match. Outside it the new model may have more, such as a self-conditioning
    input, which starts fresh. Of the buffers, only the objective's `inherited` carry over.
    """
    name = source.origin["checkpoint"]
    if tokenizer and source.tokenizer:
        require(
            tokenizer.fingerprint == source.tokenizer.fingerprint,
            f"train.init_from={name} was trained with the tokenizer {source.tokenizer.name}, and "
            f"the data uses {tokenizer.name}. Set data.tokenizer to match.",
        )
    old, new = source.blueprint, blueprint
    for key in ("blocks", "heads", "open_gates"):
        value = getattr(old.network, key)
        require(
            value == getattr(new.network, key),
            f"train.init_from={name} has model.{key}={value}. Set the same here.",
        )
    require(
        old.alphabet.classes in ((), new.alphabet.classes),
        f"train.init_from={name} has the classes {', '.join(old.alphabet.classes)}. "
        "Set data.label to a field with the same.",
    )

    names = old.parameter_names()
    if old.network.mix and new.objective.left_to_right:
        log.info("%s starts without the mix of adjacent positions in %s.", new.objective.name, name)
        names = [key for key in names if not key.endswith(".mix")]
    if new.objective.name.removesuffix("_distilled") == old.objective.name:
        names += [key for key in new.objective.inherited if key in source.weights]
    shapes, taken = new.shapes(), {key: source.weights[key] for key in names}
    if len(source.weights["embedding"]) - 1 == shapes["embedding"].shape[0] == new.alphabet.size:
        # The source's last state is a mask, or the published DUO's padding, and no token.
        tables = {"embedding", "output.weight", "output.bias"} & set(taken)
        taken |= {key: taken[key][:-1] for key in tables}

    needed = {key: x.shape for key, x in shapes.items() if key in taken or "backbone." in key}
    check_shapes(needed, taken, f"train.init_from={name}")
    if fresh := sorted(set(new.parameter_names()) - set(taken)):
        log.info("%s has no %s, which start fresh.", name, ", ".join(fresh))
    return taken
