"""Which devices the trainer's ranks take."""

import logging
import os
from contextlib import ExitStack

import torch

from grpo_trainer.bridge.fitting import fit_to_devices
from grpo_trainer.bridge.memory import device_id
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import UserError
from grpo_trainer.launcher.roles import torchrun_size
from grpo_trainer.ranks.starting import ranks_on
from grpo_trainer.wire.weights import WorkerInfo

log = logging.getLogger(__name__)


def trainer_devices(workers: list[WorkerInfo], config: TrainConfig, shared: bool = False) -> list[torch.device]:
    """One for each rank. By default the visible GPUs that the servers do not use, or those that they do."""
    gpus = {device_id(gpu := torch.device("cuda", index)): gpu for index in range(torch.cuda.device_count())}
    taken = list(dict.fromkeys(each.device for each in workers))
    beside = [gpus[each] for each in taken if each in gpus]
    chosen = beside if shared or config.colocate else [gpu for gpu in gpus.values() if gpu not in beside]
    chosen = chosen or list(gpus.values())[:1]
    count = torchrun_size() if torchrun_size() > 1 else config.trainer_procs
    if shared and count not in (None, len(workers)):
        raise UserError(
            f"Single-copy takes one rank for each of the server's {len(workers)} worker(s), not {count}",
            "start that many, or use --use-shared-memory",
            code="rank_count_unfit",
        )
    count = len(workers) if shared else count or len(chosen) or 1
    if gpus and torchrun_size() > 1:  # Each node numbers its own.
        if not (shared or config.colocate) and any(each.index < int(os.environ["LOCAL_WORLD_SIZE"]) for each in beside):
            log.warning("torchrun has put a rank on a server's GPU; part them with CUDA_VISIBLE_DEVICES")
        return chosen[:count] if shared else [torch.device("cuda")] * count
    if gpus and count > len(chosen):
        raise UserError(
            f"{count} ranks need a GPU each, and {len(chosen)} are left for them",
            "check CUDA_VISIBLE_DEVICES",
            code="too_few_gpus",
        )
    return chosen[:count] or [torch.device("cpu")] * count


def take_devices(servers: Servers, config: TrainConfig, held: ExitStack, shared: bool = False) -> None:
    """Start the ranks, and plan their memory."""
    devices = trainer_devices(servers.workers, config, shared)
    if len(devices) > 1 and config.optimizer != "adamw" and not config.uses_lora:
        raise UserError(
            f"The state of {config.optimizer} cannot be cut between {len(devices)} ranks",
            "use --optimizer adamw, or --trainer-procs 1",
            code="optimizer_not_shardable",
        )
    if devices[0].type == "cpu" and servers.workers[0].device != "cpu":
        log.warning("the server is on a GPU, but the trainer sees none, and would crawl; check CUDA_VISIBLE_DEVICES")
    held.enter_context(ranks_on(devices, config))
    fit_to_devices(servers, config, held, shared)
