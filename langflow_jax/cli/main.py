"""The `langflow-jax` program: finds the command, and turns a user's mistake into one message."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from langflow_jax import cache
from langflow_jax.cli import job, options
from langflow_jax.errors import UserError

COMMANDS = (
    "train",
    "eval",
    "sample",
    "edit",
    "distill",
    "prepare",
    "export",
    "plan",
    "bench",
    "report",
)


class _Once(argparse.Action):
    """Of two values for one option, argparse would drop the first without a word."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        given = vars(namespace).setdefault("given", {})
        if given.setdefault(self.dest, values) != values:
            parser.exit(2, f"{parser.prog}: {options.twice(self.option_strings[0])}\n")
        setattr(namespace, self.dest, values)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="langflow-jax",
        description="Train, sample and fairly compare diffusion language models.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"langflow_jax.cli.{name}")
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.register("action", None, _Once)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _set_up() -> None:
    """Logs go to standard error, and compiled programs to a cache that later commands reuse."""
    cache.keep_compiled_programs()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("langflow_jax")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    # Orbax logs a traceback from each of its threads for a failure that it then raises anyway.
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    sys.unraisablehook = _unraisable


def _unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Reads and writes that orbax abandons after a failure complain when they end."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if rest and "overrides" not in args:
        name = f"langflow-jax {args.command}"
        parser.exit(2, f"{name}: unrecognized arguments: {' '.join(rest)}. See {name} --help.\n")
    args.overrides = rest
    _set_up()
    try:
        with job.running(getattr(args, "workdir", None)):
            args.run(args)
    except BrokenPipeError:
        # The reader has what it wanted. Python would report the pipe again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        parser.exit(2, f"langflow-jax {args.command}: {error}\n")
    except MemoryError:
        parser.exit(2, f"langflow-jax {args.command}: this machine ran out of memory.\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted.\n")
