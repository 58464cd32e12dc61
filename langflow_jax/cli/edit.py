"""Rewrite a text with a continuous model, or interpolate between two."""

import argparse

from langflow_jax.cli import options
from langflow_jax.options import idle_if, refuse_idle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_checkpoint(parser)
    add = parser.add_argument
    add("--text", required=True, help="the text to start from")
    add("--strength", type=float, metavar="S", help="from 0, no change, to 1 (default: 0.3)")
    add("--towards", metavar="TEXT", help="interpolate from --text to this one instead")
    add("--num", type=int, metavar="N", help="rewrites (default: 4), or points on the path (5)")
    add("--steps", type=int, metavar="N", help="network calls, or an interpolation's intervals")
    options.add_running(parser)


def run(args: argparse.Namespace) -> None:
    idle = idle_if(args.towards is not None, "strength", "with --towards")
    refuse_idle(options.chosen(args, "strength"), idle, "--")
    model, how = (
        options.load_model(args),
        options.chosen(args, "num", "steps", "seed", "batch_size"),
    )
    if args.towards is None:
        samples = model.rewrite(args.text, **options.chosen(args, "strength"), **how)
    else:
        samples = model.interpolate(args.text, args.towards, **how)
    options.say_samples(samples, args.json)
