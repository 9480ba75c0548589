"""The peak memory of a trainer's largest rank, through loading, two steps and a save, as ranks are added."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import tyro
from measuring import SMOL, random_groups
from stepping import learn

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.distributed.startup import start_ranks
from grpo_trainer.launcher.role_configs import KEEP_FREED_MEMORY
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.runs.checkpoints import Progress
from grpo_trainer.trainer.checkpoint import save_checkpoint
from grpo_trainer.trainer.learner import Learner


def peak_bytes(ranks: Ranks) -> int:
    statuses = ranks.run_and_gather(Path("/proc/self/status").read_text)
    return max(int(each.split("VmHWM:")[1].split()[0]) * 1024 for each in statuses)


def measure(model: str, count: int) -> None:
    with TemporaryDirectory() as folder:
        config = TrainConfig.from_flags(model_name=model, save_path=Path(folder), batch_size=1, seq_len=256)
        with start_ranks(ranks := Ranks(), [torch.device("cpu")] * count, config):
            idle = peak_bytes(ranks)
            learner = Learner.create(Model.load(ModelSpec(model), ranks), config)
            for step in (1, 2):
                began = time.perf_counter()
                learn(learner, config, step, random_groups(2, step, answer_tokens=4))
            seconds = time.perf_counter() - began
            save_checkpoint(learner, Progress.at_start(config), Path(folder, "step_2"))
            print(peak_bytes(ranks), idle, seconds)


def main(model: str = SMOL, ranks: tuple[int, ...] = (1, 2, 4)) -> None:
    first = None
    for count, variables in [*((each, {}) for each in ranks), (2, KEEP_FREED_MEMORY)]:
        # Each in a process of its own, as a peak is never forgotten.
        command = [sys.executable, "-c", f"from rank_memory import measure; measure({model!r}, {count})"]
        printed = subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | variables)
        peak, idle, seconds = map(float, printed.split())
        first = first or peak
        print(
            f"{count} rank(s){' that keep freed memory' if variables else ''}: {peak / 1e9:.2f} GB, "
            f"{peak / first:.2f}x; {idle / 1e9:.2f} GB of it before loading; the second step took {seconds:.1f} s"
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
