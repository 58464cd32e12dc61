"""Tokenise a corpus once, into a folder that `train` and `eval` open at any row length."""

import argparse
import json
import os

from langflow_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--input",
        nargs="+",
        action="extend",
        required=True,
        metavar="SRC",
        help="files, folders, globs, gs:// paths, hf:OWNER/NAME, tfds:NAME, or one recipe",
    )
    add(
        "--tokenizer",
        required=True,
        metavar="T",
        help="bytes, chars, text8, a Hub name, a tokenizer.json, a .model or sentencepiece:SIZE",
    )
    add("--out", required=True, metavar="DIR", help="a new folder, or an unfinished one to resume")
    options.add_reading(add)
    heldout = parser.add_mutually_exclusive_group().add_argument
    heldout(
        "--heldout-share", type=float, metavar="X", help="the share to hold out (default: 0.05)"
    )
    heldout("--heldout-path", metavar="SRC", help="hold out this source instead of a share")
    heldout("--evaluation-only", action="store_true", help="write only a split to score")
    add(
        "--separator",
        action=argparse.BooleanOptionalAction,
        help="put EOS after each document (default: yes, unless scoring a zero-shot set)",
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
