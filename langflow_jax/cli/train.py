"""Train a model, or resume the run that the workdir holds."""

import argparse
from typing import Any

from langflow_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the run's folder")


def run(args: argparse.Namespace) -> None:
    overrides = options.overrides(args)
    from langflow_jax import api

    options.say(summary(api.train(args.config, args.workdir, overrides), args.workdir))


def summary(record: dict[str, Any], workdir: str) -> str:
    from langflow_jax.evaluation import conditions

    lines = [f"{workdir} is trained to step {record['step']:,}."]
    if "heldout/nll" in record:
        names = record["heldout/estimator"], record["heldout/kind"]
        label = f"model ({', '.join(dict.fromkeys(names))})"
        lines += [
            f"\nNats a token on {record['heldout/tokens']:,} held-out tokens (lower is better):",
            f"  {label:<22}{record['heldout/nll']:.3f} ± {record['heldout/stderr']:.3f}",
            f"  {'unigram baseline':<22}{record['heldout/unigram']:.3f}",
            f"  {'bigram baseline':<22}{record['heldout/bigram']:.3f}",
        ]
        figure = {key.removeprefix("heldout/"): x for key, x in record.items() if "/" in key}
        lines += [f"  {warning}" for warning in conditions.warnings(figure)]
    if "heldout/accuracy" in record:
        share, error = record["heldout/accuracy"], record["heldout/accuracy_stderr"]
        count = record["heldout/prompts"]
        lines.append(f"\nAccuracy on {count:,} held-out prompts: {share:.1%} ± {error:.1%}")
    if "samples" in record:
        lines += ["\nSamples:", *(f"  {options.one_line(text)}" for text in record["samples"])]
    return "\n".join(lines)
