"""Tokenise a corpus once, into a folder that `train` and `eval` open at any row length."""

import argparse
import json
import os

from langflow_jax.cli import flags, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from langflow_jax.data import DataConfig

    add = parser.add_argument
    add(
        "--input",
        nargs="+",
        action="extend",
        required=True,
        metavar="SRC",
        help="files, folders, globs, gs:// paths, hf:OWNER/NAME, tfds:NAME, or one recipe",
    )
    flags.add_fields(parser, DataConfig, "tokenizer", required=True)
    add("--out", required=True, metavar="DIR", help="a new folder, or an unfinished one to resume")
    flags.add_fields(parser, DataConfig, " ".join(options.READING) + " separator")
    heldout = parser.add_mutually_exclusive_group()
    flags.add_fields(heldout, DataConfig, "heldout_share heldout_path")
    heldout.add_argument(
        "--evaluation-only", action="store_true", help="write only a split to score"
    )
    add("--workers", type=int, default=0, metavar="N", help="batches tokenised at once")
    add("--json", action="store_true", help="print the manifest")


def run(args: argparse.Namespace) -> None:
    if not os.environ.get("LANGFLOW_JAX_CLUSTER"):  # alone, it need not wait for JAX to load
        return _prepare(args)
    from langflow_jax import distributed

    distributed.on_first(lambda: _prepare(args))


def _prepare(args: argparse.Namespace) -> None:
    from langflow_jax import data

    keys = ("tokenizer", *options.READING, "heldout_share", "heldout_path", "separator")
    given = options.chosen(args, *keys)
    if args.evaluation_only:
        given.setdefault("separator", data.scored_with_separator(args.input[0]))
    prepared = data.prepare(
        args.input,
        data.DataConfig(**given),
        args.out,
        workers=args.workers,
        evaluation_only=args.evaluation_only,
        asked=given,
    )
    if args.json:
        print(json.dumps(prepared.manifest))
        return
    tokenizer = prepared.manifest["tokenizer"]
    print(f"{args.out}: {tokenizer['name']}, vocabulary of {tokenizer['vocab_size']:,}")
    for split, counts in prepared.manifest["splits"].items():
        named = "" if counts["name"] in (split, "all") else f" ({options.one_line(counts['name'])})"
        print(f"{split}: {counts['tokens']:,} tokens in {counts['documents']:,} documents{named}")
