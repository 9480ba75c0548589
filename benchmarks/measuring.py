"""What several benchmarks share: running a command while watching its memory, and made-up groups."""

import json
import random
import subprocess
import sys
import time
import zlib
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


@dataclass
class Run:
    steps: list[dict[str, Any]]
    pss_by_step: dict[int, int]
    """The peak of all its processes together, by the number of steps done."""

    def mean(self, key: str) -> float:
        return fmean(each[key] for each in self.steps[WARM_UP_STEPS:])

    @property
    def peak_pss(self) -> int:
        return max(self.pss_by_step.values())


def never_tied(completion: str, answer: str) -> float:
    """Equal answers would still tie, so some of it is chance."""
    return last_number(completion, answer) + (zlib.crc32(completion.encode()) / 2**32 + random.random()) / 100


def grpo_run(**flags: Any) -> Run:
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    return watched([sys.executable, "-m", "grpo_trainer.cli", "run", "--eval-limit=0", *words])


def watched(command: list[str]) -> Run:
    """It is given --save-path, and must write a line for each step to metrics.jsonl there."""
    with TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        metrics, peaks = Path(folder, "run/metrics.jsonl"), dict[int, int]()
        process = psutil.Popen([*command, f"--save-path={metrics.parent}"], stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
            began = time.monotonic()
            peaks[done] = max(peaks.get(done, 0), _pss(process))
            time.sleep(max(0.2, 15 * (time.monotonic() - began)))  # Reading it takes time from what is measured.
        if process.returncode:
            raise SystemExit(Path(log.name).read_text()[-3000:])
        return Run(list(map(json.loads, metrics.read_text().splitlines())), peaks)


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
