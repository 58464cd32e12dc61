"""The `langflow-jax` program: finds the command, and turns a user's mistake into one message."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from langflow_jax import plugins
from langflow_jax.cli import flags, job, options
from langflow_jax.errors import UserError
from langflow_jax.io import cache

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
    """It knows only the commands' names, so that it loads nothing heavy."""
    parser = argparse.ArgumentParser(
        prog="langflow-jax",
        description="Train, sample and fairly compare diffusion language models.",
        epilog="`train --help` lists the objectives and keys, and `sample --help` the samplers.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        command = commands.add_parser(name, help=_summary(name), add_help=False, allow_abbrev=False)
        command.add_argument("-h", "--help", action="store_true")
        command.add_argument("--plugin", action="append", default=[])
    return parser


def _summary(command: str) -> str:
    return (importlib.import_module(f"langflow_jax.cli.{command}").__doc__ or "").splitlines()[0]


def command_parser(name: str, helping: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"langflow-jax {name}",
        description=_summary(name),
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.register("action", None, _Once)
    module = importlib.import_module(f"langflow_jax.cli.{name}")
    parser.set_defaults(run=module.run, helping=helping)
    module.add_arguments(parser)
    parser.add_argument(
        "--plugin",
        action="append",
        metavar="FILE_OR_MODULE",
        help="Python code that registers objectives, samplers, blocks or tasks; may repeat",
    )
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


def _run(command: str, words: list[str], plugin_names: list[str]) -> None:
    parser = command_parser(command)
    args, rest = parser.parse_known_args(words)
    if command == "plan":  # A run may be using this machine's accelerators.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    with job.running(getattr(args, "workdir", None), plugin_names):
        # Samplers' flags are known only now: a plugin may add some, and may start the devices.
        if "sampling" in args and rest:
            names = flags.add_sampler_options(parser)
            args, rest = parser.parse_known_args(words)
            given = {name: getattr(args, f"sampler_{name}") for name in names}
            args.sampling = {name: value for name, value in given.items() if value is not None}
        if rest and "overrides" not in args:
            hint = ", with the --plugin of any sampler of yours" if "sampling" in args else ""
            raise UserError(
                f"unrecognized arguments: {' '.join(rest)}. See {parser.prog} --help{hint}."
            )
        args.overrides = rest
        args.run(args)


def main(argv: Sequence[str] | None = None) -> None:
    parser, words = build_parser(), list(sys.argv[1:] if argv is None else argv)
    first, _ = parser.parse_known_args(words)
    words.remove(first.command)
    _set_up()
    try:
        if first.help:
            plugins.load(first.plugin)
            command_parser(first.command, helping=True).print_help()
            parser.exit()
        _run(first.command, words, first.plugin)
    except BrokenPipeError:
        # The reader has what it wanted. Python would report the pipe again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        parser.exit(2, f"langflow-jax {first.command}: {error}\n")
    except MemoryError:
        parser.exit(2, f"langflow-jax {first.command}: this machine ran out of memory.\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted.\n")
