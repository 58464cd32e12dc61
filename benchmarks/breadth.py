"""`bench` for every objective, as one table of tokens a second.

python benchmarks/breadth.py CONFIG [SECONDS]
"""

import sys

from langflow_jax.config import load_config
from langflow_jax.objectives import OBJECTIVES
from langflow_jax.planning import bench


def main(name: str, seconds: str = "1") -> None:
    print("| Objective | Training | GFLOP/s | Sampling, a call | Likelihood, a step |")
    print("|---|--:|--:|--:|--:|")
    for objective in OBJECTIVES:
        spec = f"{name}:{objective}"
        config = load_config(spec, {"train.batch_size": bench.fitting_batch(load_config(spec))})
        training, *others = bench.measure(config, seconds=float(seconds))
        least, _ = training.mflop_per_token
        cells = [
            f"{training.tokens_per_second:,.0f}",
            f"{training.tokens_per_second * least / 1e3:.0f}",
        ]
        for work in ("sampling", "likelihood"):
            own = (timing for timing in others if timing.work == work)
            cells += [", ".join(f"{x.variant} {x.tokens_per_second * x.steps:,.0f}" for x in own)]
        print(f"| `{objective}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
