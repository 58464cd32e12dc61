"""The figures of docs/sampling.md. Run it again to resume it.

    python benchmarks/steering.py STUDY --out DIR [--teacher RUN --mdlm RUN] [--authors FILE FILE]

chain     solvers, a student and MDLM against network calls, on the reference Markov chain
text      the same on real text, from two runs that were trained alike
infill    conditioning an unconditional model, against one trained with context
classes   classifier-free guidance towards one of two authors
plot      DIR/calls.png, from the results of chain and text
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import chain
import numpy as np

import langflow_jax
from langflow_jax.evaluation.generation import quality
from langflow_jax.evaluation.scorer import Scorer
from langflow_jax.sampling.generate import show

CALLS = (4, 8, 16, 32, 64)
QUIET = {"eval.every": 0, "eval.tokens": 0, "eval.samples": 0}
CHAIN_DATA = QUIET | {"data.path": str(chain.TINY / "train_rows.npy")}
SMALL = {"model.width": 32, "model.condition_width": 16}


def draw(model: langflow_jax.Model, count: int, **options: object) -> np.ndarray:
    return np.array([sample.tokens for sample in model.sample(count, **options)])


def contenders(teacher: Path, student: Path, mdlm: Path) -> list[tuple]:
    """A name, a checkpoint, a sampler and numbers of calls."""
    solvers = [(name, teacher, name, CALLS) for name in ("euler", "dpm", "ancestral")]
    return [*solvers, ("distilled", student, None, (4,)), ("mdlm", mdlm, None, CALLS)]


def on_chain(args: argparse.Namespace) -> dict:
    """The KL of the samples' transitions from the true ones."""
    student, mdlm = args.out / "chain-student", args.out / "chain-mdlm"
    rates = {"optimizer.rate": 1.5e-3, "optimizer.warmup_steps": 20, "train.batch_size": 16}
    langflow_jax.distill(chain.TINY, student, 4, CHAIN_DATA | rates | {"train.steps": 6000})
    # The reference model's size and steps.
    langflow_jax.train("quickstart:mdlm", mdlm, CHAIN_DATA | SMALL | {"train.steps": 3000})
    results = {}
    for name, path, sampler, counts in contenders(chain.TINY, student, mdlm):
        model = langflow_jax.load(path)
        samples = {n: draw(model, 2048, steps=n, sampler=sampler) for n in counts}
        results[name] = {n: [chain.transition_divergence(x)] for n, x in samples.items()}
    return results


def on_text(args: argparse.Namespace) -> dict:
    """Generative perplexity under the small GPT-2, entropy, repetition, and the first's error."""
    student, scorer = args.out / "text-student", Scorer.load("gpt2")
    langflow_jax.distill(args.teacher, student, 4, QUIET | {"train.steps": 300})
    results = {}
    for name, path, sampler, counts in contenders(args.teacher, student, args.mdlm):
        model = langflow_jax.load(path)
        results[name] = {
            n: judge(model, scorer, draw(model, 64, steps=n, sampler=sampler))
            for n in counts
            if n < 64
        }
    real = model.rows()
    return results | {"real text": {0: judge(model, scorer, real.read(np.arange(64))[0])}}


def judge(model: langflow_jax.Model, scorer: Scorer, rows: np.ndarray) -> list[float]:
    figures = quality(list(rows), [show(row, model.tokenizer) for row in rows], scorer)
    return [figures.gen_ppl, figures.entropy, figures.repetition, figures.gen_ppl_stderr]


def infill(args: argparse.Namespace) -> dict:
    """Total variation of a gap's tokens from the true conditional, then that of true draws."""
    transition, rng = chain.reference_chain(), np.random.default_rng(0)
    rows, gaps, results = chain.chain_rows(transition, 8), (3, 7, 12), {}
    models = {"reference langflow": chain.TINY}
    for context in (0, 0.3):
        models[f"langflow_plus, context {context}"] = path = args.out / f"infill-{context}"
        langflow_jax.train("quickstart", path, CHAIN_DATA | SMALL | {"method.context": context})
    for name, path in models.items():
        model, distances = langflow_jax.load(path), []
        for row in rows:
            samples = draw(model, 512, steps=32, infill=np.where(np.isin(range(16), gaps), -1, row))
            for gap in gaps:
                truth = transition[row[gap - 1]] * transition[:, row[gap + 1]]
                truth /= truth.sum()
                counts = [np.bincount(samples[:, gap], minlength=16), rng.multinomial(512, truth)]
                distances.append(abs(np.array(counts) / 512 - truth).sum(1) / 2)
        results[name] = {32: np.mean(distances, 0).tolist()}
    return results


def classes(args: argparse.Namespace) -> dict:
    """The share of samples that naive Bayes on words, which guides nothing, gives their author."""
    texts = [path.read_text().splitlines() for path in args.authors]
    records = [{"text": line, "author": i} for i, lines in enumerate(texts) for line in lines]
    data = args.out / "authors.jsonl"
    if not data.exists():
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
    labelled = {"data.path": str(data), "data.label": "author", "train.steps": 1000}
    settings = QUIET | labelled | {"data.tokenizer": "sentencepiece:1024"}
    langflow_jax.train("quickstart", args.out / "authors", settings)
    model = langflow_jax.load(args.out / "authors")

    counts = [Counter(" ".join(lines).split()) for lines in texts]
    totals = [own.total() for own in counts]

    def author(text: str) -> int:
        known = [word for word in text.split() if counts[0][word] + counts[1][word] >= 5]
        scores = [
            sum(np.log((c[w] + 0.5) / n) for w in known)
            for c, n in zip(counts, totals, strict=True)
        ]
        return int(np.argmax(scores))

    def share(label: int, guidance: float) -> float:
        samples = model.sample(128, steps=16, label=str(label), guidance=guidance, seed=label)
        return np.mean([author(sample.text) == label for sample in samples])

    return {f"guidance {w}": {16: [share(0, w), share(1, w)]} for w in (0.0, 1.0, 3.0)}


def plot(args: argparse.Namespace) -> dict:
    from matplotlib.figure import Figure

    figure = Figure((11, 3.3), layout="constrained")
    panels = [("chain", 0, "KL of transitions"), ("text", 0, "Gen. PPL"), ("text", 1, "entropy")]
    for axes, (study, column, label) in zip(figure.subplots(1, 3), panels, strict=True):
        for name, points in json.loads((args.out / f"{study}.json").read_text()).items():
            values = [figures[column] for figures in points.values()]
            if name == "real text":
                axes.axhline(values[0], color="grey", ls=":", label=name)
            else:
                axes.plot(
                    list(map(int, points)), values, "*" if len(values) == 1 else "o-", label=name
                )
        axes.set_xscale("log", base=2)
        axes.set(title=study, xlabel="network calls", ylabel=label)
    axes.legend()
    figure.savefig(args.out / "calls.png", dpi=110)
    return {}


def main() -> None:
    studies = {
        "chain": on_chain,
        "text": on_text,
        "infill": infill,
        "classes": classes,
        "plot": plot,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument("--teacher", type=Path, metavar="RUN")
    parser.add_argument("--mdlm", type=Path, metavar="RUN")
    parser.add_argument("--authors", type=Path, nargs=2, metavar="FILE", help="a paragraph a line")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    results = studies[args.study](args)
    (args.out / f"{args.study}.json").write_text(json.dumps(results))
    for name, points in results.items():
        cells = (f"{n}: {' / '.join(f'{x:.4g}' for x in figures)}" for n, figures in points.items())
        print(f"{name:<28}{'   '.join(cells)}")


if __name__ == "__main__":
    main()
