"""The small comparison of docs/results.md. Run it again to resume it.

    python benchmarks/comparison.py --corpus TEXT --unseen OTHER_TEXT --out DIR

It trains the quick start's model under each study's settings, prints Markdown tables of held-out
bounds and writes DIR/results.png. `--part 0/2` and `--part 1/2` share the runs between two
processes, and a last call without `--part` then reports.
"""

import argparse
import dataclasses
import functools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import langflow_jax
from langflow_jax.config import load_config
from langflow_jax.continuous.schedules import gumbel_cdf
from langflow_jax.io.workdir import Workdir
from langflow_jax.objectives import OBJECTIVES
from langflow_jax.planning import bench
from langflow_jax.training.logs import read_records

STEPS, SEEDS = 1200, (0, 1, 2)
TOKENIZERS = {"bytes": "bytes", "subwords": "sentencepiece:1024", "unseen": "sentencepiece:1024"}
PAPER_RATES = {"bytes": 1e-3, "subwords": 2e-3, "unseen": 2e-3}
ABLATIONS = [
    ("langflow", {"method.schedule": "uniform"}),
    ("langflow", {"method.self_conditioning": 0}),
    ("langflow_plus", {"method.schedule": "uniform"}),
    ("langflow_plus", {"method.self_conditioning": 0.25}),
    ("mdlm", {"method.self_conditioning": 0.25}),
    ("diffusion_lm", {"method.rounding": 0}),
]


@dataclasses.dataclass
class Run:
    args: argparse.Namespace
    objective: str
    data: str = "bytes"
    steps: int = STEPS
    seed: int = 0
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def workdir(self) -> Path:
        changes = [f"{key.split('.')[-1]}={value}" for key, value in self.changes.items()]
        parts = [self.objective, self.data, self.steps, self.seed, *changes]
        return self.args.out / "-".join(map(str, parts))

    @property
    def settings(self) -> dict[str, Any]:
        path = self.args.unseen if self.data == "unseen" else self.args.corpus
        settings = {"data.path": path, "data.tokenizer": TOKENIZERS[self.data], "seed": self.seed}
        settings |= {"train.steps": self.steps, "train.checkpoint_every": 0, "eval.samples": 0}
        # A document a line, on the split that the rates were tuned on, and one rate for Adam.
        settings |= {"data.revision": 1, "optimizer.time_rate": 0}
        # The first seed is also scored on the way, for the plots.
        plotted = self.seed == 0 and self.data == "bytes" and not self.changes
        plotted &= self.objective in ("langflow", "langflow_plus", "mdlm")
        settings |= {"eval.every": plotted * STEPS // 4, "eval.tokens": 12_288}
        if self.objective == "langflow":
            settings |= {"optimizer.rate": PAPER_RATES[self.data], "method.ramp_steps": 1000}
        return settings | self.changes

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        return langflow_jax.train(f"quickstart:{self.objective}", self.workdir, self.settings)


def pace(args: argparse.Namespace, objective: str, data: str) -> float:
    """Seconds for a step. It is kept, so that a resumed comparison has the same runs."""
    path = args.out / f"pace-{objective}-{data}.json"
    if not path.exists():
        config = load_config(f"quickstart:{objective}", Run(args, objective, data).settings)
        path.write_text(json.dumps(next(bench.measure(config, ("training",))).seconds))
    return json.loads(path.read_text())


def studies(args: argparse.Namespace) -> dict[str, list[list[Run]]]:
    """Each study's table, whose rows are one setting at one or more seeds."""

    def seeds(objective: str, data: str, steps: int) -> list[Run]:
        return [Run(args, objective, data, steps, seed) for seed in SEEDS]

    def equal_time(data: str) -> list[list[Run]]:
        ratio = pace(args, "langflow_plus", data) / pace(args, "mdlm", data)
        return [seeds("langflow_plus", data, STEPS), seeds("mdlm", data, round(STEPS * ratio))]

    quarter = [("langflow", STEPS), ("langflow_plus", STEPS // 4)]
    return {
        "A quarter of the tokens": [seeds(o, data, n) for data in TOKENIZERS for o, n in quarter],
        "Equal time": equal_time("bytes") + equal_time("subwords"),
        "Every objective": [[Run(args, name)] for name in OBJECTIVES],
        "Ablations": [[Run(args, name, changes=changes)] for name, changes in ABLATIONS],
    }


def table(rows: list[list[Run]]) -> Iterator[str]:
    yield "| Objective | Data | Steps | Nats a token, by seed | Mean | Unigram | Bigram |"
    yield "|---|---|--:|--:|--:|--:|--:|"
    for runs in rows:
        run, bounds = runs[0], [run.record["heldout/nll"] for run in runs]
        name = " ".join([run.objective, *(f"{key}={x}" for key, x in run.changes.items())])
        figures = (
            statistics.mean(bounds),
            *(run.record[f"heldout/{n}gram"] for n in ("uni", "bi")),
        )
        cells = [f"`{name}`", run.data, f"{run.steps:,}", ", ".join(f"{x:.3f}" for x in bounds)]
        yield f"| {' | '.join([*cells, *(f'{x:.3f}' for x in figures)])} |"


def findings(args: argparse.Namespace) -> Iterator[str]:
    """Self-conditioning under each divergence, and what becomes of regressed embeddings."""
    yield "| 64 rows | One pass | Two, full divergence | Two, detached |\n|---|--:|--:|--:|"
    for run in (Run(args, "langflow"), Run(args, "langflow_plus", changes=ABLATIONS[3][1])):
        score = functools.partial(langflow_jax.load(run.workdir).score, rows=64, steps=64)
        figures = score(self_conditioning=False), score(), score(estimator="ode_detached")
        cells = (f"{x.nll:.3f} ± {x.mc_stderr:.3f}" for x in figures)
        yield f"| `{run.objective}` | {' | '.join(cells)} |"
    for run in (Run(args, "diffusion_lm"), Run(args, "diffusion_lm", changes=ABLATIONS[5][1])):
        table = langflow_jax.load(run.workdir).checkpoint.weights["embedding"][list(b"etaoinshr ")]
        yield f"\n{run.workdir.name}: spread of ten common bytes {table.std(0).mean():.3f}"


def plot(args: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 3.3), layout="constrained")
    curves, *profiles = figure.subplots(1, 3)
    for name, axes in zip(("langflow", "langflow_plus", "mdlm"), [*profiles, None], strict=True):
        metrics = Workdir(Run(args, name).workdir).metrics
        records = [record for record in read_records(metrics) if "heldout/nll" in record]
        curves.plot(*np.array([[x["step"], x["heldout/nll"]] for x in records]).T, "o-", label=name)
        if axes:
            for x in records:
                axes.plot(
                    x["profile"]["gamma"],
                    x["profile"]["cross_entropy"],
                    ".-",
                    label=f"step {x['step']}",
                )
            loc, scale, entropy = (x[f"schedule/{key}"] for key in ("loc", "scale", "entropy"))
            gamma = np.linspace(*np.take(x["profile"]["gamma"], [0, -1]), 200)
            axes.plot(gamma, entropy * gumbel_cdf(gamma, loc, scale), "k--", label="fitted Gumbel")
            axes.set(title=name, xlabel="γ", ylabel="cross-entropy, nats")
            axes.legend()
    curves.axhline(records[-1]["heldout/bigram"], color="grey", ls=":", label="bigram")
    curves.set(title="Held-out bound on bytes", xlabel="step", ylabel="nats a token")
    curves.legend()
    figure.savefig(args.out / "results.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", required=True, help="the text that the settings were tuned on")
    parser.add_argument("--unseen", required=True, help="another text")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument("--part", metavar="I/N", help="train only every Nth run, from the Ith")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    tables = studies(args)
    if args.part:
        part, parts = map(int, args.part.split("/"))
        runs = {run.workdir: run for rows in tables.values() for runs in rows for run in runs}
        for run in list(runs.values())[part::parts]:
            print(run.workdir.name, run.record["heldout/nll"], flush=True)
        return
    for title, rows in tables.items():
        print(f"\n## {title}\n", *table(rows), sep="\n", flush=True)
    print("\n## Findings\n", *findings(args), sep="\n")
    plot(args)


if __name__ == "__main__":
    main()
