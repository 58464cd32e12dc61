"""Train a student that samples in a few network calls, from a continuous model or from DUO."""

import argparse

from langflow_jax.cli import flags, options, train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--checkpoint", required=True, metavar="M", help="the teacher")
    add("--workdir", required=True, metavar="DIR", help="the student's run folder")
    add("--calls", type=int, metavar="N", help="the student's network calls (default: 4)")
    parser.epilog = "The teacher's config is the start. Change any key with --config.KEY=VALUE."
    parser.set_defaults(overrides=[])
    if parser.get_default("helping"):
        parser.epilog += "\n\n" + flags.list_keys(students=True)


def run(args: argparse.Namespace) -> None:
    overrides = options.overrides(args)
    from langflow_jax import api

    record = api.distill(args.checkpoint, args.workdir, args.calls, overrides)
    options.say(train.summary(record, args.workdir))
