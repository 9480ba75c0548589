"""Which GPUs, or how many cores, each of grpo-run's servers and its trainer gets."""

import os
from dataclasses import dataclass, field

from grpo_trainer.base.gpus import listed_gpus
from grpo_trainer.config.checks import require
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.config.tasks import GraderOptions
from grpo_trainer.grading.specs import MODEL


@dataclass(frozen=True)
class Layout:
    """Without GPUs, every list is empty."""

    servers: list[list[str]]
    trainer: list[str]
    graders: list[str] = field(default_factory=list)
    """The GPU of a reward model, if one is left for it."""

    @property
    def gpus(self) -> list[str]:
        """Those of the servers and the trainer."""
        return list(dict.fromkeys(gpu for each in (*self.servers, self.trainer) for gpu in each))

    def is_shared(self, server: int) -> bool:
        """Whether the server has to leave room on its GPUs."""
        others = [gpu for at, each in enumerate([*self.servers, self.trainer]) if at != server for gpu in each]
        return not self.trainer or bool(set(self.servers[server]) & set(others))

    def __str__(self) -> str:
        if not self.trainer:
            return f"with no GPU, the roles share the CPU's {len(os.sched_getaffinity(0))} cores"
        places = [f"server {number} on GPU {','.join(each)}" for number, each in enumerate(self.servers, 1)]
        places.append(f"the trainer on GPU {','.join(self.trainer)}")
        return "; ".join(places + [f"the reward model on GPU {each}" for each in self.graders])


def lay_out(config: RunConfig, gpus: list[str]) -> Layout:
    """The servers take the first GPUs, and the trainer the rest; or the same, where the bridge needs that."""
    size, together = config.serving.tensor_parallel_size, config.bridge.single_copy or config.bridge.colocate
    needed, trainer = size * config.num_servers, listed_gpus(config.trainer_gpus or "")
    if not config.has_servers:
        return Layout([], trainer or gpus[: config.trainer_procs])
    if not (gpus or trainer or config.serving.vllm_gpu):
        return Layout([[] for _ in range(config.num_servers)], [])
    left = [each for each in gpus if each not in trainer]
    served = (
        listed_gpus(config.serving.vllm_gpu or "") or (trainer if together and trainer else left or trainer)[:needed]
    )
    require(
        len(served) == needed,
        f"{config.num_servers} server(s) at tensor parallel {size} need {needed} GPU(s), and have {len(served)}",
        "change --num-servers, --tensor-parallel-size or --vllm-gpu",
        code="too_few_gpus",
    )
    if not trainer:
        rest = [] if together else [each for each in gpus if each not in served]
        if has_reward_model(config.graders) and len(rest) > (config.trainer_procs or 1):
            rest.pop()
        beside_each_worker = together or (config.bridge.may_share_base and config.num_servers == 1)
        trainer = rest[: config.trainer_procs] or list(dict.fromkeys(served))[: None if beside_each_worker else 1]
    require(
        (config.trainer_procs or 0) <= len(trainer),
        f"--trainer-procs {config.trainer_procs} needs as many GPUs, not {len(trainer)}",
        "lower it, or pass --colocate",
        code="too_few_gpus",
    )
    require(
        not together or set(served) <= set(trainer),
        "With --single-copy or --colocate the trainer runs on the servers' GPUs",
        "leave out --trainer-gpus",
        code="flags_conflict",
    )
    spare = [each for each in gpus if each not in (*served, *trainer) and has_reward_model(config.graders)]
    return Layout([served[at : at + size] for at in range(0, needed, size)], trainer, spare[-1:])


def has_reward_model(config: GraderOptions) -> bool:
    return any(spec.startswith(MODEL) for spec in config.reward)


def cpu_ranks(config: RunConfig) -> int:
    """How many ranks the trainer will have without a GPU. To share weights, it has one beside each worker."""
    shares = config.bridge.single_copy or (config.bridge.may_share_base and config.num_servers == 1)
    return config.trainer_procs or (config.serving.tensor_parallel_size if shares and config.has_servers else 1)


def cpu_threads(config: RunConfig) -> tuple[int, int]:
    """For each of a server's workers, and for the whole trainer. At staleness 0 the two take turns."""
    cores = len(os.sched_getaffinity(0))
    in_turns = config.max_staleness == 0 or config.bridge.colocate or config.is_supervised
    serving, training = (cores, cores) if in_turns else (cores // 2, cores - cores // 2)
    return max(serving // (config.num_servers * config.serving.tensor_parallel_size), 1), training
