"""The layouts in which LangFlow, MDLM, DUO and BD3-LM were released: `config.json` and tensors.

Only the JSON and the safetensors file are read. The Python that those repositories ship is not.
"""

import re
from typing import Any

import numpy as np

from langflow_jax import schema
from langflow_jax.discrete.draws import NEVER
from langflow_jax.errors import UserError, require
from langflow_jax.models.base import Vocabulary
from langflow_jax.nn.attention import rotary_frequencies
from langflow_jax.nn.transformer import RUNNING, TransformerConfig
from langflow_jax.nn.weights import check_shapes
from langflow_jax.objectives import make_objective
from langflow_jax.spec import ModelSpec

Arrays = dict[str, np.ndarray]

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
TOKENIZERS = {50257: GPT2, 50258: GPT2, 30522: BERT}
"""The released files name no tokenizer, but the size of the vocabulary tells."""
BOS = {GPT2: 50256, BERT: 101}
BERT_MASK = 103

RENAMES = (
    (r"^embedding$", "backbone.vocab_embed.embedding"),
    (r"^self_cond\.", "backbone.self_cond_proj."),
    (r"^output\.", "backbone.output_layer.linear."),
    (r"^schedule\.", "proposal."),
    (r"\.log_scale$", ".scale"),
    (r"time\.up", "sigma_map.mlp.0"),
    (r"time\.down", "sigma_map.mlp.2"),
    (r"final_norm\.norm\.scale", "output_layer.norm_final.weight"),
    (r"final_norm\.modulation", "output_layer.adaLN_modulation"),
    (r"attention_norm\.norm\.scale", "norm1.weight"),
    (r"mlp_norm\.norm\.scale", "norm2.weight"),
    (r"(attention|mlp)_norm\.modulation", "adaLN_modulation"),
    (r"\.qkv\.", ".attn_qkv."),
    (r"\.attention_out\.", ".attn_out."),
    (r"\.up\.", ".mlp.0."),
    (r"\.down\.", ".mlp.2."),
    (r"\.kernel$", ".weight"),
)
"""From our names to theirs. A block's two modulations are one tensor there, attention's first."""

LANGFLOW_KEYS = {
    "logit_term": "use_bias",
    "normalise": "use_normalized_embedding",
    "cutoff": "gumbel_cutoff",
}
FREQUENCIES = "backbone.rotary_emb.inv_freq"
WINDOW = ("sampling_eps_min", "sampling_eps_max")
DERIVED = ("ramp", "first", "window")
"""Our buffers, which that layout implies or stores in another form."""


def _layout(spec: ModelSpec) -> dict[str, list[str]]:
    """For each of their tensors, ours that are stacked along its first axis."""
    layout: dict[str, list[str]] = {}
    for ours in sorted(set(spec.shapes()) - set(DERIVED)):
        theirs = ours
        for pattern, replacement in RENAMES:
            theirs = re.sub(pattern, replacement, theirs)
        layout.setdefault(theirs, []).append(ours)
    return layout


def _turned(name: str, array: np.ndarray) -> np.ndarray:
    """Their matrices are [out, in], and a flax kernel is [in, out]."""
    return np.ascontiguousarray(array.T) if name.endswith(".kernel") else array


def read_spec(config: dict[str, Any], source: object) -> ModelSpec:
    """The model that a published `config.json` describes."""
    kind = str(config.get("model_type")).lower()
    require(
        kind in ("langflow", "mdlm", "duo", "bd3lm"),
        f"{source} has model_type {config.get('model_type')!r}. The published layouts that load "
        "here are those of LangFlow, MDLM, DUO and BD3-LM.",
    )
    fixed = {
        "causal": False,
        "adaln": True,
        "cross_attn": True,
        "embedding_norm_method": "layernorm",
    }
    for key, value in (
        fixed | ({"time_conditioning": kind == "duo"} if kind in ("duo", "bd3lm") else {})
    ).items():
        require(
            config.get(key, value) == value,
            f"{source} sets {key}={config.get(key)!r}; only {value!r}, as released, is supported.",
        )
    try:
        network = {
            "width": config["hidden_size" if kind == "langflow" else "hidden_dim"],
            "blocks": config["n_blocks"],
            "heads": config["n_heads"],
            "condition_width": config["cond_dim"],
            "dropout": config.get("dropout", 0.1),
        }
        vocabulary = {"size": config["vocab_size"], "length": config["model_length"]}
        method = _method(kind, config)
    except KeyError as error:
        raise UserError(f"The config.json of {source} lacks the key {error}.") from error
    states = schema.from_dict(Vocabulary, vocabulary, "config.json")
    if TOKENIZERS.get(states.size) == BERT:
        states = Vocabulary(states.size, states.length, BERT_MASK)
    elif kind in ("mdlm", "bd3lm"):
        states = Vocabulary(states.size - 1, states.length)  # The last state is the mask.
    objective = make_objective(kind, method)
    return ModelSpec(objective, schema.from_dict(TransformerConfig, network, "model"), states)


def _method(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    if kind == "langflow":
        return {
            "self_conditioning": 0.25 * bool(config.get("self_conditioning", True)),
            **{ours: config[theirs] for ours, theirs in LANGFLOW_KEYS.items() if theirs in config},
        }
    if kind == "bd3lm":
        window = zip(("low", "high"), WINDOW, strict=True)
        stated = {ours: config[theirs] for ours, theirs in window if theirs in config}
        return {"block_size": config["block_size"], **stated}
    return {"time_conditioning": config.get("time_conditioning", False)} if kind == "mdlm" else {}


def read_weights(spec: ModelSpec, tensors: Arrays, source: object) -> Arrays:
    """Our weights from theirs. Every tensor must be there, in its shape, and no other."""
    shapes, layout, network = spec.shapes(), _layout(spec), spec.network
    expected: dict[str, tuple] = {FREQUENCIES: (network.width // network.heads // 2,)}
    for theirs, ours in layout.items():
        shape = shapes[ours[0]].shape[:: -1 if ours[0].endswith(".kernel") else 1]
        expected[theirs] = shape and (len(ours) * shape[0], *shape[1:])
    # BD3-LM saves its window only if it searched for one (`var_min`).
    if searched := "window" in shapes and any(name in tensors for name in WINDOW):
        expected |= dict.fromkeys(WINDOW, ())
    check_shapes(expected, tensors, source)

    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    require(
        np.allclose(tensors[FREQUENCIES], rotary_frequencies(network.width // network.heads), 0.01),
        f"{source} has rotary frequencies other than 10000^(−2j/d), which are the only ones here.",
    )
    weights: Arrays = {}
    for theirs, ours in layout.items():
        parts = np.split(tensors[theirs], len(ours)) if len(ours) > 1 else [tensors[theirs]]
        weights |= {name: _turned(name, part) for name, part in zip(ours, parts, strict=True)}
    if "ramp" in shapes:
        require(weights["schedule.log_scale"] > 0, f"proposal.scale in {source} is not positive.")
        weights["schedule.log_scale"] = np.asarray(np.log(weights["schedule.log_scale"]))
        weights["ramp"] = np.array(spec.objective.settings()["logit_term"], np.float32)
    if "window" in shapes:
        method = spec.objective.settings()
        window = [tensors[x] for x in WINDOW] if searched else [method["low"], method["high"]]
        weights["window"] = np.array(window, np.float32)
        states = np.arange(shapes["first"].shape[0])
        tokenizer = TOKENIZERS.get(len(states))
        starts = states == BOS[tokenizer] if tokenizer else states < spec.vocabulary.size
        weights["first"] = np.where(starts, 0, NEVER).astype(np.float32)
    return weights


def to_langflow_layout(spec: ModelSpec, weights: Arrays) -> tuple[dict[str, Any], Arrays]:
    """The `config.json` and tensors that the LangFlow authors' PyTorch code loads."""
    method, network = spec.objective.settings(), spec.network
    require(
        set(LANGFLOW_KEYS) <= set(method) and method.get("schedule") != "uniform",
        "Only the objective langflow, with a Gumbel schedule, fits the authors' layout. "
        "Export in the default layout.",
    )
    config = {
        "model_type": "LangFlow",
        "architectures": ["LangFlow"],
        "vocab_size": spec.vocabulary.size,
        "model_length": spec.vocabulary.length,
        "hidden_size": network.width,
        "cond_dim": network.condition_width,
        "n_blocks": network.blocks,
        "n_heads": network.heads,
        "dropout": network.dropout,
        "embedding_norm_method": "layernorm",
        **{theirs: method[ours] for ours, theirs in LANGFLOW_KEYS.items()},
        "self_conditioning": spec.abstract.self_conditioned,
    }
    # The model fits if that config reads back as the same one.
    theirs_spec = read_spec(config, "The export")
    lost = [
        f"model.{key}"
        for key, value in schema.to_dict(theirs_spec.network).items()
        if value != getattr(network, key) and key not in RUNNING
    ]
    lost += ["method.context"] * bool(method.get("context"))
    lost += ["data.prompt"] * spec.vocabulary.paired
    lost += ["data.label"] * bool(spec.vocabulary.classes)
    require(
        type(theirs_spec.abstract) is type(spec.abstract),
        "Only the objective langflow fits the authors' layout. Export in the default layout.",
    )
    require(
        not lost, f"The authors' network has no {', '.join(lost)}. Export in the default layout."
    )
    require(
        weights["ramp"] == method["logit_term"],
        f"The logit term's ramp stands at {float(weights['ramp']):.3f}, and the authors' layout "
        f"assumes 1. Train to step {method['ramp_steps']}, or export in the default layout.",
    )
    tensors = {FREQUENCIES: rotary_frequencies(network.width // network.heads).astype(np.float32)}
    for theirs, ours in _layout(spec).items():
        parts = [_turned(name, weights[name]) for name in ours]
        tensors[theirs] = np.concatenate(parts) if len(parts) > 1 else parts[0]
    tensors["proposal.scale"] = np.asarray(np.exp(tensors["proposal.scale"]))
    schedule = {f"gumbel_{x}": float(tensors[f"proposal.{x}"]) for x in ("loc", "scale", "entropy")}
    return config | schedule, tensors
