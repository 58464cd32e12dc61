"""Arguments and output that several commands share."""

import argparse
import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from langflow_jax.cli import flags
from langflow_jax.errors import require

if TYPE_CHECKING:
    from langflow_jax.model import Model, Sample

READING = ("format", "field", "prompt", "document", "delimiter")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="C[:OBJECTIVE]",
        help="a Python file, or quickstart, lm1b, owt, text8, tasks or sudoku; then perhaps an "
        "objective, as in owt:mdlm. Any key can be set with --config.KEY=VALUE",
    )
    parser.set_defaults(overrides=[])
    if parser.get_default("helping"):
        parser.epilog = flags.list_keys()


def twice(flag: str) -> str:
    return f"{flag} is given more than once, and only the last would have an effect. Give it once."


def overrides(args: argparse.Namespace) -> dict[str, str]:
    """The `--config.KEY=VALUE` and `--config.KEY VALUE` arguments."""
    found: dict[str, str] = {}
    words = iter(args.overrides)
    for word in words:
        require(word.startswith("--config."), f"Unknown argument {word!r}. Use --config.KEY=VALUE.")
        key, equals, value = word.removeprefix("--config.").partition("=")
        value = value if equals else next(words, "--")
        require(found.setdefault(key, value) == value, twice(f"--config.{key}"))
        require(equals or not found[key].startswith("--"), f"{word} needs a value: {word}=VALUE.")
    return found


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--checkpoint",
        required=True,
        metavar="M",
        help="a run's folder, an exported one, or a folder or Hub id in a published layout",
    )
    add("--step", type=int, metavar="N", help="a run's checkpoint to use (default: the latest)")
    add("--raw-weights", action="store_true", help="a run's raw weights instead of their EMA")


def add_running(parser: argparse.ArgumentParser) -> None:
    from langflow_jax.measure import Request

    flags.add_fields(parser, Request, "seed batch_size dtype")
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_sampling(parser: argparse.ArgumentParser, add: Callable[..., Any]) -> None:
    """`main` adds the samplers' own flags, and puts those that were given in `args.sampling`."""
    add("--sampler", metavar="S", help="default: the objective's best for the number of calls")
    add("--length", type=int, metavar="N", help="tokens in a sample (default: as in training)")
    parser.set_defaults(sampling={})
    if parser.get_default("helping"):
        flags.add_sampler_options(parser)
        parser.epilog = flags.list_samplers()


def chosen(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The named arguments that were given."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def load_model(args: argparse.Namespace) -> "Model":
    from langflow_jax import api

    dtype = getattr(args, "dtype", None) or "auto"
    return api.load(args.checkpoint, step=args.step, averaged=not args.raw_weights, dtype=dtype)


def say(result: str | dict[str, Any]) -> None:
    """Prints a result, on the first host only. A dictionary is one line of JSON."""
    import jax

    if jax.process_index() == 0:
        print(result if isinstance(result, str) else json.dumps(result), flush=True)


def say_samples(samples: Iterable["Sample"], as_json: bool) -> None:
    """Prints a line for each sample: its response, or its text, or else its ids."""
    for sample in samples:
        if as_json:
            say({name: value for name, value in vars(sample).items() if value is not None})
        elif sample.text is None:
            say(" ".join(map(str, sample.tokens)))
        else:
            say(one_line(getattr(sample, "response", sample.text)))


def one_line(text: str) -> str:
    """Text for a terminal: line breaks and control characters, which a model may write, escaped."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
