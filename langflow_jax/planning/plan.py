"""The mesh, memory, arithmetic and traffic of one training step on a topology."""

import dataclasses

from langflow_jax.config import Config
from langflow_jax.data import get_tokenizer, open_corpus
from langflow_jax.data.arrays import find_arrays
from langflow_jax.data.prepared import is_prepared
from langflow_jax.data.sources import is_files
from langflow_jax.data.tokenizer_names import comes_from_corpus, size_to_train
from langflow_jax.io.storage import as_path
from langflow_jax.models.base import Vocabulary
from langflow_jax.planning.flops import Flops, step_flops
from langflow_jax.planning.topology import Topology, as_on_tpu
from langflow_jax.spec import ModelSpec
from langflow_jax.training import run
from langflow_jax.training.fitting import Candidates, remedies

PUBLISHED = {"openai-community/gpt2": (50257, None), "google-bert/bert-base-uncased": (30522, 103)}
"""The size and mask id of the shipped configs' tokenizers, so that planning needs no download."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """Bytes are for one chip and one step."""

    chips: int
    slices: int
    mesh: dict[str, int]
    parameters: int
    tokens: int
    """In a step, over all chips."""
    accumulation: int
    """The config's, or else the one that `train` would try first."""
    rows_per_chip: int
    """At once, so in one part of an accumulated batch."""
    state_bytes: int
    """Weights, their EMA and the optimiser's state. This is exact."""
    working_bytes: int
    """Activations and gradients. This is an estimate."""
    chip_bytes: int
    """What JAX may use."""
    fits: bool
    remedy: str
    """What to change if it does not."""
    flops: Flops
    """In a step, over all chips."""
    seconds_at_peak: tuple[float, ...]
    """What those operations take at the chips' nominal rate. No real step is as fast."""
    traffic_bytes: dict[str, int]
    """What a chip sends over the `fsdp` axis, the `data` axis, and of that between `slices`."""


def planned_spec(config: Config, classes: tuple[str, ...] = ()) -> ModelSpec:
    """The model that the config trains, without reading or tokenising any text."""
    data = config.data
    if find_arrays(data.path, data) or (is_files(data.path) and is_prepared(as_path(data.path))):
        return run.spec_for(config, open_corpus(data, asked=()))
    if comes_from_corpus(data.tokenizer):  # `chars` is planned with as many as there are bytes
        size, mask_id = size_to_train(data.tokenizer) or 256, None
    elif data.tokenizer in PUBLISHED:
        size, mask_id = PUBLISHED[data.tokenizer]
    else:
        tokenizer = get_tokenizer(data.tokenizer)
        size, mask_id = tokenizer.vocab_size, tokenizer.mask_id
    vocabulary = Vocabulary(size, data.length, mask_id, classes, data.paired)
    return ModelSpec(config.method, config.model, vocabulary)


def traffic(weight_bytes: int, data: int, fsdp: int, slices: int, parts: int) -> dict[str, int]:
    """What ring collectives send from each chip, with weights and gradients in float32.

    For each part of a batch the weights are gathered twice, for the forward and the backward pass,
    and the gradients are scattered. Each chip's share of those is then summed over the replicas.
    """
    gathered = 3 * weight_bytes * (fsdp - 1) / fsdp
    summed = 2 * weight_bytes / fsdp * (data - 1) / data
    crossing = 2 * weight_bytes / (data * fsdp) * (slices - 1)
    sent = {"fsdp": gathered, "data": summed, "slices": crossing}
    return {axis: round(parts * count) for axis, count in sent.items()}


def make_plan(config: Config, topology: Topology) -> Plan:
    """Traces the real step for the topology. Nothing is compiled, and no array is made."""
    mesh, room = topology.mesh(config.mesh), topology.chip.room()
    data, fsdp = mesh.axis_sizes

    # cuDNN cannot be traced without a GPU, and stores what splash attention does.
    with as_on_tpu():
        spec = planned_spec(config)
        steps = Candidates(spec, config, mesh, padded=config.data.layout == "padded")
        parts = steps.propose(room)
        working = steps.estimate(parts)
        flops = step_flops(spec, steps.with_parts(parts), mesh)
    parameters = sum(x.size for x in steps.state.params.values())
    fits = steps.held + working <= room.capacity
    return Plan(
        chips=topology.chips,
        slices=topology.slices,
        mesh=dict(mesh.shape),
        parameters=parameters,
        tokens=config.train.batch_size * spec.vocabulary.length,
        accumulation=parts,
        rows_per_chip=steps.rows // parts,
        state_bytes=steps.held,
        working_bytes=working,
        chip_bytes=room.capacity,
        fits=fits,
        remedy="" if fits else remedies(config, steps.rows // parts),
        flops=flops,
        seconds_at_peak=tuple(count / topology.chips / topology.chip.flops for count in flops),
        traffic_bytes=traffic(4 * parameters, data, fsdp, topology.slices, parts),
    )
