"""Measure a model's likelihood, the quality of its samples, and its accuracy."""

import argparse

from langflow_jax.cli import flags, options
from langflow_jax.errors import require
from langflow_jax.options import idle_if, refuse_idle

READING = (*options.READING, "packing", "separator")
SWEEPS = ("step", "data", "steps", "calls")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from langflow_jax.data import DataConfig
    from langflow_jax.measure import Request

    flags.add_fields(parser, Request, "checkpoint step metrics out")
    parser.add_argument(
        "--raw-weights", action="store_true", help="raw weights instead of their EMA"
    )
    options.add_running(parser)

    group = parser.add_argument_group("data", "Text is by default read as in training.")
    flags.add_fields(group, Request, "data", nargs="+", action="extend", type=str, metavar="D")
    group.add_argument("--text", action="append", help="score this text by itself; may repeat")
    group.add_argument("--texts", metavar="FILE", help="score each document of a file by itself")
    flags.add_fields(group, Request, "rows")
    flags.add_fields(group, DataConfig, " ".join(READING))

    group = parser.add_argument_group("likelihood")
    flags.add_fields(group, Request, "estimator steps")
    group.add_argument(
        "--no-self-conditioning", action="store_true", help="score the one-pass model"
    )

    group = parser.add_argument_group("generation and accuracy")
    flags.add_fields(group, Request, "samples num calls scorer tokenizer")
    options.add_sampling(parser, group.add_argument)


def run(args: argparse.Namespace) -> None:
    if args.text or args.texts:
        return _score_texts(args)
    from langflow_jax import api
    from langflow_jax.evaluation import evaluate
    from langflow_jax.report import terminal

    results = api.evaluate(
        args.checkpoint,
        averaged=not args.raw_weights,
        self_conditioning=not args.no_self_conditioning,
        reading=options.chosen(args, *READING),
        sampling=options.chosen(args, "sampler", "length") | args.sampling,
        **options.chosen(args, *SWEEPS, "metrics", "estimator", "rows", "samples", "num", "out"),
        **options.chosen(args, "scorer", "tokenizer", "seed", "batch_size", "dtype"),
    )
    # The shape of the JSON follows the command, and not how many checkpoints there happen to be.
    asked = [args.step, list(evaluate.expand(args.data or ())), args.steps, args.calls]
    missing = evaluate.left_out(args.data or (), results)
    if not args.json:
        options.say(terminal.describe(results))
    elif any(len(values or ()) > 1 for values in asked) or "all" in (args.step or ()):
        options.say({"results": results} | ({"missing": missing} if missing else {}))
    elif len(results) == 1:
        options.say(results[0])
    else:
        first, second = results
        merged: dict = {"metric": f"{first['metric']},{second['metric']}"}
        merged[f"{second['metric']}_protocol"] = second["protocol"]
        merged["warnings"] = list(dict.fromkeys(first["warnings"] + second["warnings"]))
        options.say(second | first | merged)
    require(
        not missing,
        f"There is no figure for {', '.join(missing)}, for the reason logged above. The others are "
        "recorded. Give a copy of each missing set as --data NAME:PATH.",
    )


def _score_texts(args: argparse.Namespace) -> None:
    require(not args.prompt, "--prompt names a key of --data FILE, which is how to score pairs.")
    idle = ["data", "samples", "calls", "num", "scorer", "tokenizer", "out", "sampler", "length"]
    idle += ["packing", "separator", *(() if args.texts else options.READING)]
    reason = "on texts that are scored by themselves"
    given = options.chosen(args, *idle) | args.sampling
    refuse_idle(given, idle_if(True, given, reason), "--")
    require(args.checkpoint, "Give --checkpoint, the model that scores the texts.")
    require(not (args.text and args.texts), "Give --text or --texts, not both.")
    require(args.metrics in (None, ["likelihood"]), "To judge texts as samples, use --samples.")
    for name in ("step", "steps"):
        values = getattr(args, name) or [None]
        require(len(values) == 1 and values != ["all"], f"Texts are scored at one --{name}.")
        setattr(args, name, values[0])
    from langflow_jax.evaluation.reading import read_texts
    from langflow_jax.report import terminal

    model = options.load_model(args)
    field, reading = model.checkpoint.reading.get("field", "text"), options.chosen(args, *READING)
    texts = args.text or read_texts(args.texts, None, field, **reading)
    how = options.chosen(args, "estimator", "steps", "rows", "seed", "batch_size")
    figure = model.score(texts, self_conditioning=not args.no_self_conditioning, **how)
    result = {"metric": "likelihood", **figure.to_dict()}
    options.say(result if args.json else terminal.describe([result], texts))
