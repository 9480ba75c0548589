"""Opens the bridge that a config asks for."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from grpo_trainer.bridge.broadcast import BroadcastBridge, ColocatedBridge
from grpo_trainer.bridge.interface import Bridge
from grpo_trainer.bridge.memory import device_id
from grpo_trainer.bridge.placement import take_devices, trainer_devices
from grpo_trainer.bridge.restart import RestartBridge
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.bridge.single_copy import SharedModel, SingleCopyBridge
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.config.training import BridgeMode
from grpo_trainer.errors import Refused, UserError

log = logging.getLogger(__name__)


@contextmanager
def open_bridge(config: TrainConfig, resuming: bool = False) -> Iterator[Bridge]:
    with ExitStack() as held:
        yield BRIDGES[config.weight_bridge_mode](Servers(config, resuming), config, held)


def _open_lora(servers: Servers, config: TrainConfig, held: ExitStack) -> Bridge:
    from grpo_trainer.bridge.lora import LoraBridge  # peft takes a second to import.

    if config.weight_bridge_mode == "lora_restart":
        log.warning("lora_restart is lora_only here, as a swap needs no restart; start grpo-serve with --enable-lora")
    servers.attach(held)
    take_devices(servers, config, held, shared=config.single_copy)
    return LoraBridge(servers, config)


def _open_in_place(servers: Servers, config: TrainConfig, held: ExitStack) -> Bridge:
    servers.attach(held)
    named = config.colocate or config.single_copy or config.use_shared_memory or config.sparse_sync
    shared = None if named else _shared_if_possible(servers, config)
    take_devices(servers, config, held, shared=config.single_copy or shared is not None)
    if config.single_copy or shared:
        return SingleCopyBridge(servers, shared or SharedModel(servers.links[0], config.model_name))
    return (ColocatedBridge if config.colocate else BroadcastBridge)(servers, config)


def _shared_if_possible(servers: Servers, config: TrainConfig) -> SharedModel | None:
    own = [device_id(each) for each in trainer_devices(servers.workers, config)]
    theirs = [each.device for each in servers.workers]
    if servers.several or len(own) > 1 or theirs != own:
        where = map(", ".join, (own, theirs))
        log.info("chose broadcast, as the trainer is on %s, and the server's workers on %s", *where)
        return None
    try:
        shared = SharedModel(servers.links[0], config.model_name)
    except (UserError, Refused) as error:
        log.info("chose broadcast, as single-copy was refused: %s", str(error).rpartition("; ")[0] or error)
        return None
    log.info("chose single-copy, as the trainer and the server are both on this host's %s", own[0])
    return shared


BRIDGES: dict[BridgeMode, Callable[[Servers, TrainConfig, ExitStack], Bridge]] = {
    "shared_vllm": _open_in_place,
    "lora_only": _open_lora,
    "lora_restart": _open_lora,
    "none": RestartBridge,
}
