"""Compiles a program for H100s without having one, and prints its memory and estimated speed.

    python benchmarks/h100.py --config owt:mdlm [--hlo FILE] [--config.KEY=VALUE …]

The batch is 32 rows for each GPU, in one part. One that `train.batch_size` sets is split as `plan`
proposes. Memory is the compiler's own figure. Nothing runs, so this says nothing of numerics, and
the times are estimates.
"""

import argparse
import collections
from pathlib import Path

import jax
from deviceless import cuda, hlo, programs, roofline

from langflow_jax.cli import options
from langflow_jax.config import load_config
from langflow_jax.errors import UserError, require
from langflow_jax.parallel import memory
from langflow_jax.planning.plan import make_plan
from langflow_jax.planning.topology import Topology

ROWS = 32


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    options.add_config(parser)
    add, odds = parser.add_argument, roofline.Odds()
    add("--hlo", type=Path, metavar="FILE", help="write the optimised HLO there")
    add(
        "--work", default="train", help="train (the default), sample[:SAMPLER] or score[:ESTIMATOR]"
    )
    add("--gpus", type=int, default=1, metavar="N", help="on one host (default: 1)")
    add("--kernels", type=int, default=12, metavar="N", help="list the N dearest (default: 12)")
    add(
        "--trips",
        type=float,
        default=odds.trips,
        metavar="N",
        help="of each loop whose length depends on the data (default: %(default)s)",
    )
    return parser


def report(kernels: list[roofline.Kernel], tokens: int, listed: int) -> None:
    for name, cautious in (("Estimated", False), ("Cautious estimate", True)):
        took = roofline.seconds(kernels, cautious)
        print(f"{name:<19}{1e3 * took:.1f} ms, {tokens / took:,.0f} tokens/s")
    flops, alike = collections.Counter(), collections.defaultdict(list)
    for kernel in kernels:
        flops[kernel.precision] += kernel.launches * kernel.flops
        alike[kernel.label].append(kernel)
    print(f"{'Products':<19}{', '.join(f'{x / 1e12:.2f} TFLOP in {y}' for y, x in flops.items())}")
    other = sum(x.launches * x.traffic for x in kernels if not x.flops)
    print(f"{'Other traffic':<19}{other / 1e9:.0f} GB")
    print(f"{'Launches':<19}{sum(x.launches for x in kernels):,.0f}")
    if listed:
        print(f"\n{'ms':>7}{'cautious':>10}{'launches':>10}  kernel")
    for group in sorted(alike.values(), key=roofline.seconds, reverse=True)[:listed]:
        plain, cautious = (1e3 * roofline.seconds(group, x) for x in (False, True))
        launches = sum(x.launches for x in group)
        print(f"{plain:7.2f}{cautious:10.2f}{launches:10g}  {group[0].label}")


def main(args: argparse.Namespace) -> None:
    require(args.gpus > 0, f"--gpus must be positive, not {args.gpus}.")
    require(args.work.partition(":")[0] in programs.WORK, f"Unknown --work {args.work!r}.")
    cuda.start()
    given, topology = options.overrides(args), Topology.parse(f"h100-{args.gpus}")
    config = load_config(args.config, {"train.batch_size": ROWS * args.gpus} | given)
    if "train.batch_size" in given and args.work == "train":
        parts = make_plan(config, topology).accumulation
        config = load_config(args.config, given | {"train.accumulation": parts})
        jax.clear_caches()  # of traces for the plan's devices
    with cuda.as_on_h100():
        traced = programs.trace(config, args.work, cuda.mesh(args.gpus, config.mesh))
        compiled = traced.lower().compile()
    text = compiled.as_text()
    if args.hlo:
        args.hlo.write_text(text)
    rows, pool = config.train.batch_size, topology.chip.room().capacity
    split = f" in {parts} parts" if (parts := config.train.accumulation) > 1 else ""
    print(f"{config.method.name}: {args.work} on {args.gpus} H100, {rows} rows{split}")
    print(
        f"{'Peak memory':<19}{memory.peak(compiled) / 1e9:.2f} GB on each GPU, of {pool / 1e9:.1f}"
    )
    kernels = list(roofline.kernels(hlo.parse(text), roofline.Odds(args.trips)))
    report(kernels, rows * config.data.length, args.kernels)


if __name__ == "__main__":
    parser = arguments()
    known, rest = parser.parse_known_args()
    known.overrides = rest
    try:
        main(known)
    except (UserError, OSError) as error:
        parser.exit(2, f"{error}\n")
