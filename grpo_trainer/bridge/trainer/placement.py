"""Which devices the trainer's ranks take, and how the trainer fits the memory that the servers leave there."""

import logging
import os
import socket
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch

from grpo_trainer.base.devices import device_id
from grpo_trainer.base.gpus import torchrun_size
from grpo_trainer.base.logs import NEWS
from grpo_trainer.bridge.trainer.servers import Servers
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.distributed.startup import start_ranks
from grpo_trainer.errors import UserError
from grpo_trainer.model.loading import meta_model
from grpo_trainer.model.plan import needs
from grpo_trainer.model.plan.advice import smallest_change
from grpo_trainer.model.plan.facts import GB, Gpu, ModelShape
from grpo_trainer.model.plan.needs import CONTEXT_BYTES, Trainer, with_allowances
from grpo_trainer.model.plan.survey import shape_of
from grpo_trainer.model.plan.trainer import TrainerPlan, disk_bytes, disk_warning, fit_trainer, host_warning, room_of
from grpo_trainer.wire.weights import WorkerInfo

log = logging.getLogger(__name__)


def trainer_devices(workers: list[WorkerInfo], config: TrainConfig, shared: bool = False) -> list[torch.device]:
    """One for each rank. By default the visible GPUs that the servers do not use, or those that they do."""
    gpus = {device_id(gpu := torch.device("cuda", index)): gpu for index in range(torch.cuda.device_count())}
    taken = list(dict.fromkeys(each.device for each in workers))
    beside = [gpus[each] for each in taken if each in gpus]
    chosen = beside if shared or config.bridge.colocate else [gpu for gpu in gpus.values() if gpu not in beside]
    chosen = chosen or list(gpus.values())[:1]
    count = torchrun_size() if torchrun_size() > 1 else config.trainer_procs
    if shared and count not in (None, len(workers)):
        raise UserError(
            f"Single-copy takes one rank for each of the server's {len(workers)} worker(s), not {count}",
            "start that many, or leave out --single-copy",
            code="rank_count_unfit",
        )
    count = len(workers) if shared else count or len(chosen) or 1
    if gpus and torchrun_size() > 1:  # Each node numbers its own.
        if not (shared or config.bridge.colocate) and any(
            each.index < int(os.environ["LOCAL_WORLD_SIZE"]) for each in beside
        ):
            log.warning("torchrun has put a rank on a server's GPU; part them with CUDA_VISIBLE_DEVICES")
        return chosen[:count] if shared else [torch.device("cuda")] * count
    if gpus and count > len(chosen):
        raise UserError(
            f"{count} ranks need a GPU each, and {len(chosen)} are left for them",
            "check CUDA_VISIBLE_DEVICES",
            code="too_few_gpus",
        )
    return chosen[:count] or [torch.device("cpu")] * count


class Fit(NamedTuple):
    """How the trainer fits its devices."""

    plan: TrainerPlan
    must_offload: bool
    """True if a rank's state does not fit on its GPU beside a server that is awake."""


def take_devices(servers: Servers, config: TrainConfig, ranks: Ranks, stack: ExitStack, shared: bool = False) -> Fit:
    """Start the ranks, and plan their memory."""
    devices = trainer_devices(servers.workers, config, shared)
    if len(devices) > 1 and config.optimization.optimizer != "adamw" and not config.uses_lora:
        raise UserError(
            f"The state of {config.optimization.optimizer} cannot be cut between {len(devices)} ranks",
            "use --optimizer adamw, or --trainer-procs 1",
            code="optimizer_not_shardable",
        )
    if devices[0].type == "cpu" and any(each.device != "cpu" for each in servers.workers):
        log.warning("the server is on a GPU, but the trainer sees none, and would crawl; check CUDA_VISIBLE_DEVICES")
    stack.enter_context(start_ranks(ranks, devices, config))
    return fit_to_devices(servers, config, ranks, stack, shared)


@dataclass(frozen=True)
class Seat:
    """Where a rank is, and what it finds free there."""

    host: str
    host_free: int
    device: str
    gpu: Gpu | None


def fit_to_devices(servers: Servers, config: TrainConfig, ranks: Ranks, stack: ExitStack, shares_weights: bool) -> Fit:
    """Plan the trainer's side, before it loads anything."""
    dtype = getattr(torch, servers.dtype)
    images = bool(config.images) or any(link.served.images for link in servers.links)

    def measure(name: str) -> ModelShape:
        return shape_of(meta_model(name, dtype, config.trust_remote_code, images))

    shape = measure(config.model_name).taught_by(config.learning.teacher_model, config.model_name, measure)
    shape, seats = shape.loaded(config.load_in_4bit), ranks.run_and_gather(_seat, ranks)
    trainer = Trainer(shape, config, dtype.itemsize, len(seats), shares_weights)
    ranks_on, on_gpu = Counter(each.host for each in seats), seats[0].gpu is not None
    host_free = min(each.host_free // ranks_on[each.host] for each in seats)

    copies = config.bridge.weight_bridge_mode == "shared_vllm" and not shares_weights
    outside = CONTEXT_BYTES + copies * needs.receive_buffer(shape, dtype.itemsize, config)
    shares = [
        [link.served.gpu_share or 0.0 for link in servers.links for each in link.workers if each.device == seat.device]
        for seat in seats
    ]
    rooms = [room_of(seat.gpu, own, outside) for seat, own in zip(seats, shares, strict=True) if seat.gpu]
    room = min((each.in_turns if config.bridge.colocate else each.at_once for each in rooms), default=host_free)

    plan = fit_trainer(trainer, room, on_gpu)
    must_offload = any(with_allowances(trainer.resting()) > each.at_once for each in rooms)
    if on_gpu and not config.bridge.colocate:
        stack.callback(_limit_allocator, ranks, [1.0] * len(seats))
        ranks.run(_limit_allocator, ranks, [each.allocator_share for each in rooms])

    a_rank = " a rank" if len(seats) > 1 else ""
    log.info("memory plan: %s", plan.describe_choices(), extra=NEWS)
    summary = (
        f"the trainer may need {plan.needed / GB:.2f} GB{a_rank} ({plan.describe_parts()}), and has {room / GB:.2f}"
    )
    if plan.needed <= room:
        log.info("memory plan: %s", summary, extra=NEWS)
    else:

        def fits(changed: TrainConfig) -> bool:
            same_bridge = (changed.bridge.weight_bridge_mode == "none") == (config.bridge.weight_bridge_mode == "none")
            same_bridge &= changed.load_in_4bit == config.load_in_4bit  # The servers are running already.
            other = Trainer(shape, changed, dtype.itemsize, len(seats), shares_weights)
            return same_bridge and fit_trainer(other, room, on_gpu).needed <= room

        change = smallest_change(config, fits) or "with a smaller model, or a smaller share for a server beside it"
        log.warning("%s; it would fit %s", summary, change)

    parked = sum(trainer.resting().values()) if config.bridge.colocate and must_offload else 0
    most_ranks = max(ranks_on.values())
    on_host = host_warning((trainer.offloaded() + parked) * most_ranks * on_gpu, host_free * most_ranks)
    for warning in filter(
        None, (on_host, disk_warning(disk_bytes(trainer, config.training_steps), config.records.save_path))
    ):
        log.warning("%s", warning)
    return Fit(plan, must_offload)


def _seat(ranks: Ranks) -> Seat:
    device = ranks.device
    return Seat(socket.gethostname(), psutil.virtual_memory().available, device_id(device), _gpu_of(device))


def _gpu_of(device: torch.device) -> Gpu | None:
    """What this process holds already counts as free, since the plan counts it again."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return Gpu(total, free + torch.cuda.memory_reserved(device) + CONTEXT_BYTES)


def _limit_allocator(ranks: Ranks, shares: list[float]) -> None:
    """torch caches freed blocks until the GPU is full, and would take what a server leaves free for its own passes."""
    torch.cuda.set_per_process_memory_fraction(shares[ranks.rank], ranks.device)
