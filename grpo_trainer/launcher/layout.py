"""Which GPUs, or how many cores, each of grpo-run's servers and its trainer gets."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass

from grpo_trainer.config.checks import require
from grpo_trainer.config.roles import RunConfig


@dataclass(frozen=True)
class Layout:
    """Without GPUs, every list is empty."""

    servers: list[list[str]]
    trainer: list[str]

    def is_shared(self, server: int) -> bool:
        """Whether the server has to leave room on its GPUs."""
        others = [gpu for at, each in enumerate([*self.servers, self.trainer]) if at != server for gpu in each]
        return not self.trainer or bool(set(self.servers[server]) & set(others))

    def __str__(self) -> str:
        if not self.trainer:
            return f"with no GPU, the roles share the CPU's {len(os.sched_getaffinity(0))} cores"
        places = [f"server {number} on GPU {','.join(each)}" for number, each in enumerate(self.servers, 1)]
        return "; ".join([*places, f"the trainer on GPU {','.join(self.trainer)}"])


def visible_gpus() -> list[str]:
    if (given := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [each for each in _listed(given) if each != "-1"]
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    return []


def lay_out(config: RunConfig, gpus: list[str]) -> Layout:
    """The servers take the first GPUs, and the trainer the rest; or the same, where the bridge needs that."""
    size, together = config.tensor_parallel_size, config.single_copy or config.colocate
    needed, trainer = size * config.num_servers, _listed(config.trainer_gpus or "")
    if not (gpus or trainer or config.vllm_gpu):
        return Layout([[] for _ in range(config.num_servers)], [])
    left = [each for each in gpus if each not in trainer]
    served = _listed(config.vllm_gpu or "") or (trainer if together and trainer else left or trainer)[:needed]
    require(
        len(served) == needed,
        f"{config.num_servers} server(s) at tensor parallel {size} need {needed} GPU(s), and have {len(served)}; "
        "change --num-servers, --tensor-parallel-size or --vllm-gpu.",
    )
    if not trainer:
        rest = [] if together else [each for each in gpus if each not in served]
        trainer = rest[: config.trainer_procs] or list(dict.fromkeys(served))[: None if together else 1]
    require(
        (config.trainer_procs or 0) <= len(trainer),
        f"--trainer-procs {config.trainer_procs} needs as many GPUs, not {len(trainer)}; lower it, or pass --colocate.",
    )
    require(
        not together or set(served) <= set(trainer),
        "With --single-copy or --colocate the trainer runs on the servers' GPUs; leave out --trainer-gpus.",
    )
    return Layout([served[at : at + size] for at in range(0, needed, size)], trainer)


def cpu_threads(config: RunConfig) -> tuple[int, int]:
    """For each of a server's workers, and for the whole trainer. At staleness 0 the two take turns."""
    cores = len(os.sched_getaffinity(0))
    in_turns = config.max_staleness == 0 or config.colocate
    serving, training = (cores, cores) if in_turns else (cores // 2, cores - cores // 2)
    return max(serving // (config.num_servers * config.tensor_parallel_size), 1), training


def _listed(text: str) -> list[str]:
    return [each.strip() for each in text.split(",") if each.strip()]
