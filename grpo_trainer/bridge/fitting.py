"""Fits the trainer into the memory that the servers leave it, and keeps it there."""

import logging
import socket
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import psutil
import torch

from grpo_trainer.bridge.memory import device_id
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.logs import NEWS
from grpo_trainer.models.loading import weightless_model
from grpo_trainer.planning import needs
from grpo_trainer.planning.advice import smallest_change
from grpo_trainer.planning.facts import GB, Gpu
from grpo_trainer.planning.needs import CONTEXT_BYTES, Trainer, with_allowances
from grpo_trainer.planning.survey import shape_of
from grpo_trainer.planning.trainer import disk_bytes, disk_warning, fit_trainer, host_warning, room_of
from grpo_trainer.ranks import team

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Seat:
    """Where a rank is, and what it finds free there."""

    host: str
    host_free: int
    device: str
    gpu: Gpu | None


def fit_to_devices(servers: Servers, config: TrainConfig, held: ExitStack, shares_weights: bool) -> None:
    """Plan the trainer's side, before it loads anything. The plan is left in `team.current`."""
    dtype = getattr(torch, servers.served.dtype)
    shape, seats = shape_of(weightless_model(config.model_name, dtype)), team.on_each(_seat)
    trainer = Trainer(shape, config, dtype.itemsize, len(seats), shares_weights)
    ranks_on, on_gpu = Counter(each.host for each in seats), seats[0].gpu is not None
    host_free = min(each.host_free // ranks_on[each.host] for each in seats)

    copies = config.weight_bridge_mode == "shared_vllm" and not shares_weights
    outside = CONTEXT_BYTES + copies * needs.receive_buffer(shape, dtype.itemsize, config)
    shares = [
        [link.served.gpu_share or 0.0 for link in servers.links for each in link.workers if each.device == seat.device]
        for seat in seats
    ]
    rooms = [room_of(seat.gpu, own, outside) for seat, own in zip(seats, shares, strict=True) if seat.gpu]
    room = min((each.in_turns if config.colocate else each.at_once for each in rooms), default=host_free)

    plan = team.current.plan = fit_trainer(trainer, room, on_gpu)
    team.current.must_park = any(with_allowances(trainer.resting()) > each.at_once for each in rooms)
    if on_gpu and not config.colocate:
        held.callback(_limit_allocator, [1.0] * len(seats))
        team.everywhere(_limit_allocator, [each.allocator_share for each in rooms])

    a_rank = " a rank" if len(seats) > 1 else ""
    log.info("memory plan: %s", plan.describe_choices(), extra=NEWS)
    summary = (
        f"the trainer may need {plan.needed / GB:.2f} GB{a_rank} ({plan.describe_parts()}), and has {room / GB:.2f}"
    )
    if plan.needed <= room:
        log.info("memory plan: %s", summary, extra=NEWS)
    else:

        def fits(changed: TrainConfig) -> bool:
            same_bridge = (changed.weight_bridge_mode == "none") == (config.weight_bridge_mode == "none")
            other = Trainer(shape, changed, dtype.itemsize, len(seats), shares_weights)
            return same_bridge and fit_trainer(other, room, on_gpu).needed <= room

        change = smallest_change(config, fits) or "with a smaller model, or a smaller share for a server beside it"
        log.warning("%s; it would fit %s", summary, change)

    parked = sum(trainer.resting().values()) if config.colocate and team.current.must_park else 0
    most_ranks = max(ranks_on.values())
    on_host = host_warning((trainer.offloaded() + parked) * most_ranks * on_gpu, host_free * most_ranks)
    for warning in filter(None, (on_host, disk_warning(disk_bytes(trainer, config.training_steps), config.save_path))):
        log.warning("%s", warning)


def _seat() -> Seat:
    device = team.current.device
    return Seat(socket.gethostname(), psutil.virtual_memory().available, device_id(device), _gpu_of(device))


def _gpu_of(device: torch.device) -> Gpu | None:
    """What this process holds already counts as free, since the plan counts it again."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return Gpu(total, free + torch.cuda.memory_reserved(device) + CONTEXT_BYTES)


def _limit_allocator(shares: list[float]) -> None:
    """torch caches freed blocks until the GPU is full, and would take what a server leaves free for its own passes."""
    torch.cuda.set_per_process_memory_fraction(shares[team.current.rank], team.current.device)
