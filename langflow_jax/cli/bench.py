"""Time a config's training, sampling and likelihood on this machine, with random tokens."""

import argparse
import dataclasses

from langflow_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    add = parser.add_argument
    add("--work", default="training,sampling,likelihood", metavar="W", help="default: %(default)s")
    add("--seconds", type=float, default=3.0, metavar="S", help="for each timing (default: 3)")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    overrides = options.overrides(args)
    import jax

    from langflow_jax.config import load_config
    from langflow_jax.planning import bench

    fitting = bench.fitting_batch(load_config(args.config, overrides))
    config = load_config(args.config, {"train.batch_size": fitting, **overrides})
    timings = bench.measure(config, tuple(args.work.split(",")), args.seconds)
    hardware = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    dtype = config.model.compute_dtype.name
    if args.json:
        about = {"objective": config.method.name, "devices": hardware, "dtype": dtype}
        options.say(about | {"timings": [dataclasses.asdict(timing) for timing in timings]})
        return
    options.say(f"{config.method.name} in {dtype} on {hardware}, {config.train.batch_size} rows")
    options.say(f"{'':<31}{'steps':>6}{'seconds':>10}{'tokens/s':>12}{'peak MiB':>10}")
    for t in timings:
        options.say(
            f"{t.work:<12}{t.variant:<19}{t.steps:>6}{t.seconds:>10.4f}"
            f"{t.tokens_per_second:>12,.0f}{t.peak_bytes / 2**20:>10,.0f}"
        )
