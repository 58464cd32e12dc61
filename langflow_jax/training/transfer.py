"""`train.init_from`: which of a checkpoint's arrays start a new run."""

import logging

import numpy as np

from langflow_jax.data import Tokenizer
from langflow_jax.errors import require
from langflow_jax.io.pretrained import Checkpoint
from langflow_jax.nn.weights import Inherited, check_shapes
from langflow_jax.spec import ModelSpec

log = logging.getLogger(__name__)


def weights_for(
    spec: ModelSpec, tokenizer: Tokenizer | None, source: Checkpoint
) -> dict[str, np.ndarray]:
    """The source's parameters, each of which must have a place of its shape in the new model.

    The backbones must match. Outside it the new model may have more, such as a self-conditioning
    input, which starts fresh. Of the buffers, the `Inherited` carry over to a like model.
    """
    name = source.origin["checkpoint"]
    if tokenizer and source.tokenizer:
        require(
            tokenizer.fingerprint == source.tokenizer.fingerprint,
            f"train.init_from={name} was trained with the tokenizer {source.tokenizer.name}, and "
            f"the data uses {tokenizer.name}. Set data.tokenizer to match.",
        )
    old, new = source.spec, spec
    for key in ("width", "blocks", "heads", "norm", "mlp", "block", "tie_head", "open_gates"):
        value = getattr(old.network, key)
        require(
            value == getattr(new.network, key),
            f"train.init_from={name} has model.{key}={value}. Set the same here.",
        )
    require(
        old.vocabulary.classes in ((), new.vocabulary.classes),
        f"train.init_from={name} has the classes {', '.join(old.vocabulary.classes)}. "
        "Set data.label to a field with the same.",
    )

    names = old.names()
    if old.network.mix and new.objective.left_to_right:
        log.info("%s starts without the mix of adjacent positions in %s.", new.objective.name, name)
        names = [key for key in names if not key.endswith(".mix")]
    if old.vocabulary.paired and not new.abstract.marks_given:
        names.remove("clean_flag")
    if isinstance(new.abstract, type(old.abstract)):
        names += [key for key in old.names(Inherited) if key in new.names(Inherited)]
    shapes, taken = new.shapes(), {key: source.weights[key] for key in names}
    for key in {"embedding", "output.weight", "output.bias"} & set(taken) & set(shapes):
        if len(taken[key]) - 1 == shapes[key].shape[0] == new.vocabulary.size:
            taken[key] = taken[key][:-1]  # That state is a mask, or the published DUO's padding.

    needed = {key: x.shape for key, x in shapes.items() if key in taken or "backbone." in key}
    check_shapes(needed, taken, f"train.init_from={name}")
    if fresh := sorted(set(new.names()) - set(taken)):
        log.info("%s lacks these parameters, which start fresh: %s.", name, ", ".join(fresh))
    return taken
