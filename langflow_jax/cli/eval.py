"""Measure a model's likelihood, and the quality of its samples."""

import argparse
from collections.abc import Callable
from typing import Any

from langflow_jax.cli import options
from langflow_jax.errors import require
from langflow_jax.options import idle_if, refuse_idle

READING = (*options.READING, "packing", "separator")
SWEEPS = ("step", "data", "steps", "calls")


def _listed(item: Callable[[str], Any]) -> Callable[[str], list]:
    def numbers(text: str) -> list:  # argparse shows this name in its message
        return [item(word.strip()) for word in text.split(",")]

    return numbers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, numbers = parser.add_argument, {"type": _listed(int), "metavar": "N[,N…]"}
    add("--checkpoint", metavar="M", help="a run, an export, or a published folder or Hub id")
    add(
        "--step",
        type=_listed(lambda word: word if word == "all" else int(word)),
        metavar="N[,N…]",
        help="a run's checkpoints, or all (default: the latest)",
    )
    add("--raw-weights", action="store_true", help="a run's own weights instead of their average")
    add(
        "--metrics",
        type=_listed(str),
        metavar="LIST",
        help="any of likelihood (the default), generation and mauve, with commas",
    )
    add("--out", metavar="DIR", help="record the figures there (default: in the run, or the cache)")
    options.add_running(parser)

    add = parser.add_argument_group("data", "Text is by default read as in training.").add_argument
    add(
        "--data",
        nargs="+",
        action="extend",
        metavar="D",
        help="text, a recipe, a prepared folder, a .npy, or zero-shot[:FOLDER] for the seven sets "
        "(default: the run's held-out split)",
    )
    add("--text", action="append", metavar="TEXT", help="score this text by itself; may repeat")
    add("--texts", metavar="FILE", help="score each document of a file by itself")
    add("--rows", type=int, metavar="N", help="use a sample of N rows or texts, chosen by --seed")
    options.add_reading(add)
    add("--packing", help="wrapped, unwrapped or padded")
    add("--separator", action=argparse.BooleanOptionalAction, help="put EOS after each document")

    add = parser.add_argument_group("likelihood").add_argument
    add("--estimator", metavar="E", help="continuous models: ode, ode_exact, sde or ode_detached")
    add("--steps", **numbers, help="solver intervals, or draws for each row")  # type: ignore[arg-type]
    add("--no-self-conditioning", action="store_true", help="score the one-pass model")

    add = (group := parser.add_argument_group("generation")).add_argument
    add("--samples", metavar="FILE", help="judge samples made elsewhere; needs no checkpoint")
    add("--num", type=int, metavar="N", help="samples (default: --rows, or else 1024)")
    add("--calls", **numbers, help="network calls for each sample")  # type: ignore[arg-type]
    add("--scorer", metavar="G", help="a GPT-2's Hub id or folder, or none (default: gpt2-large)")
    add("--tokenizer", metavar="T", help="for samples or a model that come without one")
    options.add_sampling(group)  # type: ignore[arg-type]


def run(args: argparse.Namespace) -> None:
    if args.text or args.texts:
        return _score_texts(args)
    from langflow_jax import measure
    from langflow_jax.report import terminal

    results = measure.evaluate(
        args.checkpoint,
        averaged=not args.raw_weights,
        self_conditioning=not args.no_self_conditioning,
        reading=options.chosen(args, *READING),
        sampling=options.chosen(args, *options.SAMPLING),
        **options.chosen(args, *SWEEPS, "metrics", "estimator", "rows", "samples", "num", "out"),
        **options.chosen(args, "scorer", "tokenizer", "seed", "batch_size", "dtype"),
    )
    # The shape of the JSON follows the command, and not how many checkpoints there happen to be.
    asked = [args.step, list(measure.expand(args.data or ())), args.steps, args.calls]
    missing = measure.left_out(args.data or (), results)
    if not args.json:
        options.say(terminal.describe(results))
    elif any(len(values or ()) > 1 for values in asked) or "all" in (args.step or ()):
        options.say({"results": results} | ({"missing": missing} if missing else {}))
    elif len(results) == 1:
        options.say(results[0])
    else:
        likelihood, generation = results
        merged = {"metric": "likelihood,generation", "generation_protocol": generation["protocol"]}
        merged["warnings"] = likelihood["warnings"] + generation["warnings"]
        options.say(generation | likelihood | merged)
    require(
        not missing,
        f"There is no figure for {', '.join(missing)}, for the reason logged above. The others are "
        "recorded. Give a copy of each missing set as --data NAME:PATH.",
    )


def _score_texts(args: argparse.Namespace) -> None:
    idle = ["data", "samples", "calls", "num", "scorer", "tokenizer", "out", *options.SAMPLING]
    idle += ["packing", "separator", *(() if args.texts else options.READING)]
    reason = "on texts that are scored by themselves"
    refuse_idle(options.chosen(args, *idle), idle_if(True, idle, reason), "--")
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
