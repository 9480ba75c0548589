"""What several benchmarks share: running a command while watching its memory, and made-up groups."""

import json
import os
import random
import re
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from grpo_trainer.grading.graders import last_number
from grpo_trainer.wire.atropos import MASKED, PostedGroup

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEVER_TIED = f"{__file__}:never_tied"
WARM_UP_STEPS = 2

Until = Callable[[dict[str, Any]], bool]


class Failed(SystemExit):
    """A command's failure, with the end of its output."""


@dataclass
class Run:
    steps: list[dict[str, Any]]
    pss_by_step: dict[int, int]
    """The peak of all its processes together, by the number of steps done."""
    seconds: float
    """From the command to its end, or to the record that it was run `until`."""

    def mean(self, key: str) -> float:
        return fmean(each[key] for each in self.steps[min(WARM_UP_STEPS, len(self.steps) // 2) :])

    @property
    def peak_pss(self) -> int:
        return max(self.pss_by_step.values())


def never_tied(completion: str, answer: str) -> float:
    """Equal answers would still tie, so some of it is chance."""
    return last_number(completion, answer) + (zlib.crc32(completion.encode()) / 2**32 + random.random()) / 100


def grpo_run(until: Until | None = None, /, **flags: Any) -> Run:
    named = {name.replace("_", "-"): value for name, value in ({"eval_limit": 0} | flags).items()}
    words = [f"--no-{name}" if value is False else f"--{name}={value}" for name, value in named.items()]
    return watched([sys.executable, "-m", "grpo_trainer.cli", "run", *words], until)


def watched(command: list[str], until: Until | None = None) -> Run:
    """It is given --save-path, and must write a line for each step to metrics.jsonl there."""
    with TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        metrics, peaks, started = Path(folder, "run/metrics.jsonl"), dict[int, int](), time.monotonic()
        process = psutil.Popen([*command, f"--save-path={metrics.parent}"], stdout=log, stderr=subprocess.STDOUT)
        try:
            while process.poll() is None:
                records = _records(metrics)
                if until and any(map(until, records)):
                    break
                began = time.monotonic()
                peaks[len(records)] = max(peaks.get(len(records), 0), _pss(process))
                time.sleep(max(0.2, 15 * (time.monotonic() - began)))  # Reading it takes time from what is measured.
            if process.poll():
                raise Failed(Path(log.name).read_text()[-3000:])
            return Run(_records(metrics), peaks, time.monotonic() - started)
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait()


def processor() -> str:
    """Its name, with the family and model that a virtual machine's name leaves out, and the cores that we may use."""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
    kind = f"family {fields.get('cpu family')}, model {fields.get('model')}"
    return f"{len(os.sched_getaffinity(0))} cores of {fields.get('model name')} ({kind})"


def _records(path: Path) -> list[dict[str, Any]]:
    *whole_lines, _ = path.read_text().split("\n") if path.exists() else [""]
    return list(map(json.loads, whole_lines))


def random_groups(count: int, seed: int = 0, prompt_tokens: int = 40, answer_tokens: int = 16) -> list[PostedGroup]:
    rng, groups = random.Random(seed), []
    for _ in range(count):
        prompt = rng.choices(range(250), k=prompt_tokens)
        answers = [rng.choices(range(250), k=answer_tokens) for _ in range(8)]
        masks = [[MASKED] * prompt_tokens + each for each in answers]
        groups.append(PostedGroup([prompt + each for each in answers], masks, [rng.random() for _ in answers]))
    return groups


def _pss(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
