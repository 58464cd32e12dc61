"""Generate text from a model."""

import argparse

from langflow_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_checkpoint(parser)
    add = parser.add_argument
    add("--num", type=int, default=4, metavar="N", help="samples to make (default: 4)")
    add("--steps", type=int, metavar="N", help="network calls (NFE) for each sample")
    add("--prompt", metavar="TEXT", help="text that each sample starts with")
    add("--infill", metavar="TEXT", help="text in which each {N} is a gap of N tokens to fill")
    add("--stop", action="store_true", help="cut each sample at the end of its text")
    options.add_sampling(parser, add)
    options.add_running(parser)


def run(args: argparse.Namespace) -> None:
    names = ("steps", "prompt", "infill", "stop", "seed", "batch_size", "sampler", "length")
    samples = options.load_model(args).stream(
        args.num, **options.chosen(args, *names), **args.sampling
    )
    options.say_samples(samples, args.json)
