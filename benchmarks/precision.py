"""Checks the fast paths against the plain float32 ones, on whatever device is here.

    python benchmarks/precision.py [RUN …]

It compares the device's fused attention with the plain form, and then each run's bound (by default
the reference model's) in bfloat16 and in float32, with the same noise.
"""

import sys

import chain
import jax.numpy as jnp

import langflow_jax
from langflow_jax.discrete.masking import two_stream_pattern
from langflow_jax.nn import selfcheck
from langflow_jax.nn.attention import Use, fused_kernel

LENGTH, CHANNELS = 256, 64


def main() -> None:
    passed, pattern = True, two_stream_pattern(LENGTH // 2, 4)
    if kernel := fused_kernel(jnp.bfloat16, LENGTH, CHANNELS):
        for mask in ({}, {"causal": True}, {"pattern": pattern}, {"padded": True}):
            use = Use(kernel, LENGTH, CHANNELS, **mask)
            passed &= (error := max(selfcheck.errors(use).values())) <= selfcheck.TOLERANCE
            print(f"{use}: largest relative error {error:.4f}")
    else:
        print("This device has no fused attention to check.")

    for run in sys.argv[1:] or [chain.TINY]:
        models = [langflow_jax.load(run, dtype=dtype) for dtype in ("float32", "bfloat16")]
        rows = models[0].rows(None if sys.argv[1:] else chain.TINY / "rows.npy")
        objective = models[0].spec.objective
        for estimator in dict.fromkeys(
            [next(iter(objective.estimators)), models[0].spec.monitor()]
        ):
            steps = None if objective.estimators[estimator].kind == "exact" else 16
            options = {"estimator": estimator, "steps": steps, "rows": 4096 // rows.length}
            wide, narrow = (model.score(rows, **options).nll for model in models)
            passed &= abs(narrow - wide) < 0.005
            print(f"{objective.name}, {estimator}: {wide:.4f}, {narrow - wide:+.4f} in bfloat16")
    sys.exit(0 if passed else "A fast path is off.")


if __name__ == "__main__":
    main()
