"""Generate text from a model."""

import argparse

from langflow_jax.cli import options
from langflow_jax.options import idle_if, refuse_idle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_checkpoint(parser)
    add = parser.add_argument
    add("--num", type=int, metavar="N", help="samples to make (default: 4, or 1 of each prompt)")
    add("--steps", type=int, metavar="N", help="network calls (NFE) for each sample")
    add("--prompt", metavar="TEXT", help="text that each sample starts with")
    add("--prompts", metavar="FILE", help="records with a `prompt` or `messages`, or lines of text")
    add("--field", metavar="KEY", help="the key or column of those prompts, if it is another")
    add("--format", help="the format of that file, if its name does not tell it")
    add("--infill", metavar="TEXT", help="text in which each {N} is a gap of N tokens to fill")
    add("--stop", action="store_true", help="cut each sample at the end of its text")
    options.add_sampling(parser, add)
    options.add_running(parser)


def run(args: argparse.Namespace) -> None:
    names = ("steps", "prompt", "infill", "stop", "seed", "batch_size", "sampler", "length")
    asked, reading = options.chosen(args, *names), options.chosen(args, "field", "format")
    refuse_idle(reading, idle_if(args.prompts is None, reading, "without --prompts"), "--")
    model = options.load_model(args)
    if args.prompts is not None:
        from langflow_jax.evaluation.reading import read_prompts

        usual = model.checkpoint.reading.get("prompt", "")
        asked["prompts"] = read_prompts(args.prompts, usual, **reading)
    options.say_samples(model.stream(args.num, **asked, **args.sampling), args.json)
