"""Work out a training step's memory, arithmetic and traffic for each chip, without the chips."""

import argparse
import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

from langflow_jax.cli import options

if TYPE_CHECKING:
    from langflow_jax.planning.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    add = parser.add_argument
    add("--topology", required=True, metavar="T", help="such as v5e-256, v4-64 or h100-8")
    add("--slices", type=int, default=1, metavar="N", help="copies of that slice (default: 1)")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    overrides = options.overrides(args)
    from langflow_jax.config import load_config
    from langflow_jax.planning.plan import make_plan
    from langflow_jax.planning.topology import Topology

    topology = Topology.parse(args.topology, args.slices)
    plan = make_plan(load_config(args.config, overrides), topology)
    options.say(dataclasses.asdict(plan) if args.json else describe(plan))


def _span(values: Iterable[float], unit: float) -> str:
    return " to ".join(dict.fromkeys(f"{float(f'{x / unit:.4g}'):,g}" for x in values))


def describe(plan: "Plan") -> str:
    from langflow_jax.parallel.memory import show

    verdict = "enough" if plan.fits else f"too little: {plan.remedy}"
    sent = plan.traffic_bytes
    rows = {
        "Mesh": f"data {plan.mesh['data']} × fsdp {plan.mesh['fsdp']}, "
        f"on {plan.chips} chip(s) in {plan.slices} slice(s)",
        "Parameters": f"{plan.parameters:,}",
        "Batch": f"{plan.tokens:,} tokens, in {plan.accumulation} part(s) of "
        f"{plan.rows_per_chip} row(s) on a chip",
        "Memory on a chip": "",
        "  training state": show(plan.state_bytes),
        "  working, estimated": show(plan.working_bytes),
        "  JAX has": f"{show(plan.chip_bytes)}, which is {verdict}",
        "Matrix products": "",
        "  for a token": f"{_span(plan.flops, 1e6 * plan.tokens)} MFLOP",
        "  for a step": f"{_span(plan.flops, 1e12)} TFLOP",
        "  at the chips' peak": f"{_span(plan.seconds_at_peak, 1e-3)} ms",
        "Sent by a chip in a step, estimated": "",
        "  over fsdp": show(sent["fsdp"]),
        "  over data": f"{show(sent['data'])}, of which {show(sent['slices'])} between slices",
    }
    return "\n".join(f"{name:<22}{value}".rstrip() for name, value in rows.items())
