"""The time and memory until the first problem of a large Parquet file is posed, beside an uncached load by `datasets`.

Each load has a new process, and is timed after its imports. The rows have verl's shape.
"""

import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import datasets
import tyro

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.data.order import problem_at
from grpo_trainer.envs.task import load_task


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    """Resident, with the pages of the memory map that were touched."""


def row(at: int, answer: str) -> dict[str, Any]:
    return {
        "data_source": "math",
        "prompt": [{"role": "user", "content": f"Problem {at}. " + "A boat leaves the harbour at dawn. " * 7}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": answer.replace("N", str(at))},
        "extra_info": {"split": "train", "index": at},
    }


def write(path: Path, rows: int, answer: str) -> None:
    datasets.disable_progress_bars()
    starts = range(0, rows, 50_000)
    parts = ([row(at, answer) for at in range(start, min(start + 50_000, rows))] for start in starts)
    datasets.concatenate_datasets(list(map(datasets.Dataset.from_list, parts))).to_parquet(path, batch_size=50_000)


def by_datasets(path: Path) -> None:
    with TemporaryDirectory() as cache:
        assert datasets.Dataset.from_parquet(str(path), cache_dir=cache)[0]["prompt"]


def by_us(path: Path) -> None:
    assert problem_at(load_task(TaskOptions.from_flags(data=str(path))).train, seed=0, index=0).prompt


def measured(load: Callable[[Path], None], path: Path) -> Cost:
    datasets.disable_progress_bars()
    began, cpu_before = time.perf_counter(), time.process_time()
    load(path)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Cost(time.perf_counter() - began, time.process_time() - cpu_before, peak_mb)


def main(rows: int = 1_000_000, rounds: int = 3, answer: str = "N") -> None:
    """In `answer`, N stands for the row's number."""
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        pool.submit(write, path := Path(folder, "rows.parquet"), rows, answer).result()
        runs = [[pool.submit(measured, load, path).result() for load in (by_datasets, by_us)] for _ in range(rounds)]
    theirs, ours = (Cost(*map(median, zip(*costs, strict=True))) for costs in zip(*runs, strict=True))
    for name, cost in (("datasets", theirs), ("grpo-trainer", ours)):
        print(f"{name:13}{cost.seconds:6.1f} s{cost.cpu_seconds:6.1f} CPU s{cost.peak_mb:6.0f} MB")
    print(
        f"{ours.seconds / theirs.seconds:.1f}x its time, and {ours.cpu_seconds / theirs.cpu_seconds:.1f}x its CPU time"
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
