"""Speed and peak memory of `prepare` as a corpus grows, and the speed of the loader.

python benchmarks/data.py CORPUS.jsonl.xz [--copies 10] [--tokenizer openai-community/gpt2]
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from etils import epath

from langflow_jax import data
from langflow_jax.data.readers import read_file

LAYOUTS = ("documents.jsonl", "paragraphs.txt", "one-line.txt", "array.json")


def texts(corpus: str, copies: int) -> Iterator[str]:
    for _ in range(copies):
        yield from (text for text, _ in read_file(epath.Path(corpus), data.DataConfig()))


def lay_out(path: Path, documents: Iterator[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        match path.name:
            case "documents.jsonl":
                file.writelines(json.dumps({"text": text}) + "\n" for text in documents)
            case "paragraphs.txt":
                file.writelines(text + "\n" for text in documents)
            case "one-line.txt":
                file.writelines(text.replace("\n", " ") + " " for text in documents)
            case "array.json":
                for number, text in enumerate(documents):
                    file.write(("," if number else "[") + json.dumps({"text": text}))
                file.write("]")


def prepare(source: str, tokenizer: str, out: Path) -> str:
    start, cpu = time.perf_counter(), time.process_time()
    manifest = data.prepare([source], data.DataConfig(tokenizer=tokenizer), out).manifest
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    tokens = sum(split["tokens"] for split in manifest["splits"].values())
    # Unlike getrusage's figure, VmHWM does not carry over from the parent process.
    peak_kb = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    return (
        f"{tokens / 1e6:6.1f}M tokens {seconds:5.1f} s ({cpu:5.1f} s of CPU) "
        f"{tokens / seconds / 1e6:5.1f}M tokens/s {peak_kb * 1024 / 1e9:5.2f} GB"
    )


def load(folder: Path, batch_size: int, steps: int = 1000) -> str:
    import jax

    rows = data.open_corpus(data.DataConfig(path=str(folder), length=1024)).train
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    batches = data.train_batches(rows, seed=0, batch_size=batch_size, start=0, sharding=sharding)
    next(batches)
    start = time.perf_counter()
    for _ in range(steps):
        jax.block_until_ready(next(batches))
    rate = steps * batch_size * rows.length / (time.perf_counter() - start)
    batches.close()
    return f"loading {batch_size} × 1,024: {rate / 1e6:.0f}M tokens/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="JSON Lines with the field `text`")
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()
    # A fresh process for each case, so that each has its own peak.
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        data.get_tokenizer(args.tokenizer).save(tokenizer := f"{scratch}/tokenizer")

        def report(label: str, source: str) -> None:
            result = pool.submit(prepare, source, tokenizer, Path(scratch, label)).result()
            print(f"{label:22}{result}", flush=True)

        report("as given", args.corpus)
        for layout in LAYOUTS:
            for copies in (1, args.copies):
                lay_out(path := Path(scratch, layout), texts(args.corpus, copies))
                report(f"{layout} ×{copies}", str(path))
                path.unlink()
        for batch_size in (32, 512):
            print(load(Path(scratch, f"{LAYOUTS[0]} ×{args.copies}"), batch_size))


if __name__ == "__main__":
    main()
