"""The comparison on tasks of docs/pairs.md. Run it again to resume it.

    python benchmarks/tasks.py --task sudoku --out DIR

Each objective trains for the same time, and answers with the same number of network calls.
`--part 0/2` and `--part 1/2` share the objectives between two processes, each best held to one
core, and a last call without `--part` then prints the table.
"""

import argparse
import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

import langflow_jax
from langflow_jax.config import load_config
from langflow_jax.io.cache import keep_compiled_programs

Options = dict[str, Any]

TASKS = {
    "sudoku": ("task:sudoku:size=6,test=1000", 84, 41),
    "star": ("task:star:arms=3,length=4", 45, 5),
}
"""The data, the row's length, and the response's, which is the calls that `ar` needs."""
SEEDS, FIRST_STEPS = (0, 1, 2), 200
PROMPTS, TRIAL_PROMPTS = 500, 150

GREEDY = {"temperature": 0}
FLOW_SAMPLERS = [{}, {"sampler": "ancestral", "noise": 64}, {"sampler": "surest"} | GREEDY]
SAMPLERS: dict[str, list[Options]] = {
    "ar": [{}, GREEDY],
    "mdlm": [{"sampler": name} | GREEDY for name in ("confidence", "margin", "entropy")],
    "duo": [{}, {"sampler": "greedy_tail"}, GREEDY],
    "langflow": FLOW_SAMPLERS,
    "langflow_plus": FLOW_SAMPLERS,
}
GENERAL = {
    "model": ("open_gates", "mix", "corpus_init"),
    "optimizer": ("muon_rate", "warmup_steps"),
    "method": ("self_conditioning", "noise_spread", "ramp_steps"),
}
"""What `tasks` gives `langflow_plus`, and here `langflow` too."""


@dataclasses.dataclass
class Run:
    args: argparse.Namespace
    objective: str
    seed: int

    @property
    def workdir(self) -> Path:
        return (
            self.args.out / f"{self.args.task}-{self.args.minutes:g}m-{self.objective}-{self.seed}"
        )

    @property
    def settings(self) -> Options:
        path, length, _ = TASKS[self.args.task]
        settings = {"data.path": path, "data.length": length, "seed": self.seed}
        settings |= {f"eval.{key}": 0 for key in ("every", "tokens", "prompts", "samples")}
        if self.objective == "langflow":
            plus = load_config("tasks:langflow_plus").to_dict()
            settings |= {f"{x}.{key}": plus[x][key] for x, keys in GENERAL.items() for key in keys}
            settings |= {"optimizer.rate": 3e-3, "optimizer.time_rate": 1e-3}
        if self.objective == "mdlm":
            settings["method.self_conditioning"] = 0.5
        return settings

    def train_to(self, steps: int) -> Options:
        settings = self.settings | {"train.steps": steps}
        return langflow_jax.train(f"tasks:{self.objective}", self.workdir, settings)

    def train(self) -> Options:
        """The first seed is extended until it has had its time. The others take as many steps."""
        if self.seed != SEEDS[0]:
            return self.train_to(dataclasses.replace(self, seed=SEEDS[0]).result()["steps"])
        budget, record = 60 * self.args.minutes, self.train_to(FIRST_STEPS)
        while record["seconds"] < 0.99 * budget:
            # A quarter of the time at once, so that a change of pace cannot carry it far past.
            until = min(record["seconds"] + budget / 4, budget)
            record = self.train_to(round(record["step"] * until / record["seconds"]))
        return record

    def accuracy(self, sampling: Options, prompts: int, seed: int) -> float:
        calls = {} if self.objective == "ar" else {"calls": TASKS[self.args.task][2]}
        (result,) = langflow_jax.evaluate(
            self.workdir, metrics="accuracy", sampling=sampling, rows=prompts, seed=seed, **calls
        )
        return 100 * result["accuracy"]

    def result(self) -> Options:
        """The run's accuracy with the sampler that does best in a trial, on the test set too."""
        if not (path := Path(f"{self.workdir}.json")).exists():
            record, tried = self.train(), SAMPLERS[self.objective]
            trials = [self.accuracy(x, TRIAL_PROMPTS, seed=1) for x in tried]
            best = tried[trials.index(max(trials))]
            result = {"accuracy": self.accuracy(best, PROMPTS, seed=0), "sampling": best}
            result |= {"trials": trials, "steps": record["step"], "seconds": record["seconds"]}
            path.write_text(json.dumps(result))
        return json.loads(path.read_text())


def row(runs: list[Run]) -> str:
    results = [run.result() for run in runs]
    accuracies = [result["accuracy"] for result in results]
    samplers = (" ".join(f"{k}={x}" for k, x in result["sampling"].items()) for result in results)
    cells = [
        f"`{runs[0].objective}`",
        f"{statistics.mean(result['steps'] for result in results):,.0f}",
        ", ".join(f"{x:.0f}" for x in accuracies),
        f"{statistics.mean(accuracies):.0f}",
        "; ".join(dict.fromkeys(x or "default" for x in samplers)),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=TASKS, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10, help="of training, for each run")
    parser.add_argument("--part", help="I/N: only every Nth objective, from the Ith")
    args = parser.parse_args()
    if args.part:
        first, step = map(int, args.part.split("/"))
        for run in (
            Run(args, name, seed) for name in list(SAMPLERS)[first::step] for seed in SEEDS
        ):
            print(run.workdir.name, run.result(), flush=True)
        return
    print("| Objective | Steps | Solved, %, by seed | Mean | Sampler |\n|---|--:|--:|--:|---|")
    for name in SAMPLERS:
        print(row([Run(args, name, seed) for seed in SEEDS]))


if __name__ == "__main__":
    keep_compiled_programs()
    main()
