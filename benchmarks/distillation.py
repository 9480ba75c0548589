"""How many tokens GRPO and distillation sample until SmolLM2-135M has gained 0.25 on the held-out sums of `arithmetic`.

The teacher is what GRPO has made of the model in 20 steps. Every run is evaluated after each step, and is stopped once
it has the gain. FOLDER keeps the teacher and each run's metrics, and a run that is there already is not made again.
"""

import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import tyro
from measuring import SMOL

GAIN = 0.25
TEACHER_STEPS = 20
COMMON = {"model": SMOL, "engine": "transformers", "max_new_tokens": 16, "lr": 2e-5, "max_staleness": 0}
Records = list[dict[str, Any]]


def start(folder: Path, episodes: int, **flags: Any) -> subprocess.Popen[bytes]:
    flags |= {"batch_size": episodes, "gradient_accumulation_steps": 1, "save_path": folder}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in (COMMON | flags).items()]
    return subprocess.Popen([sys.executable, "-m", "grpo_trainer.cli", "run", *words], stdout=sys.stderr)


def read(metrics: Path) -> Records:
    with suppress(FileNotFoundError):
        return list(map(json.loads, metrics.read_text().split("\n")[:-1]))
    return []


def accuracies(records: Records) -> list[float]:
    return [each["eval/accuracy"] for each in records if "eval/accuracy" in each]


def step_of_gain(records: Records) -> int | None:
    curve = accuracies(records)
    return next((step for step, each in enumerate(curve) if round(each - curve[0], 6) >= GAIN), None)


def until_the_gain(folder: Path, episodes: int, **flags: Any) -> Records:
    kept, metrics = folder.with_suffix(".jsonl"), folder / "metrics.jsonl"
    if not kept.exists():
        run = start(folder, episodes, eval_interval=1, **flags)
        while run.poll() is None and not step_of_gain(read(metrics)):
            time.sleep(0.2)
        if run.returncode:
            raise SystemExit(f"The run in {folder} has failed.")
        run.terminate()
        run.wait()
        metrics.rename(kept)
        shutil.rmtree(folder)
    return read(kept)


def summary(records: Records) -> str:
    """On-policy, and with no group dropped, the trained tokens are all that were sampled for training."""
    reached = step_of_gain(records)
    steps = [each for each in records if "train/tokens" in each][:reached]
    if steps[-1]["queue/dropped"]:
        raise SystemExit("Groups were dropped, and their tokens are not on record.")
    tokens, curve = sum(each["train/tokens"] for each in steps), accuracies(records)[: len(steps) + 1]
    return f"{tokens} tokens{'' if reached else ', in vain'} (accuracy {' '.join(f'{each:.2f}' for each in curve)})"


def main(
    folder: Path,
    /,
    grpo: tuple[str, ...] = ("4x8", "1x8", "1x4"),
    distill: tuple[str, ...] = ("4x8", "8x1", "4x1"),
    seeds: tuple[int, ...] = (1, 2, 3),
    steps: int = 8,
) -> None:
    """`grpo` and `distill` are the sizes of a step to try, each as PROMPTSxANSWERS. The teacher has the seed 0."""
    teacher = folder / "teacher" / f"step_{TEACHER_STEPS}"
    if not teacher.exists() and start(teacher.parent, 32, training_steps=TEACHER_STEPS, seed=0).wait():
        raise SystemExit("The teacher's run has failed.")
    print(f"the teacher's accuracy is {accuracies(read(teacher.parent / 'metrics.jsonl'))[-1]:.2f}", flush=True)
    for algorithm, sizes, flags in (("grpo", grpo, {}), ("distill", distill, {"teacher": teacher})):
        for size in sizes:
            prompts, answers = map(int, size.split("x"))
            usual = {"algorithm": algorithm, "group_size": answers, "training_steps": steps, **flags}
            for seed in seeds:
                records = until_the_gain(folder / f"{algorithm}-{size}-{seed}", prompts * answers, seed=seed, **usual)
                print(f"{algorithm}, {size}, seed {seed}: {summary(records)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
