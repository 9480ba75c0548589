"""Opens the bridge that a config asks for."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from grpo_trainer.bridge.broadcast import BroadcastBridge, ColocatedBridge
from grpo_trainer.bridge.interface import Bridge
from grpo_trainer.bridge.manifest import mapped_views
from grpo_trainer.bridge.memory import device_id
from grpo_trainer.bridge.placement import take_devices, trainer_devices
from grpo_trainer.bridge.restart import RestartBridge
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.bridge.single_copy import SharedModel, SingleCopyBridge
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.config.training import BridgeMode
from grpo_trainer.errors import Refused, Unsupported, UserError
from grpo_trainer.launcher.roles import torchrun_size
from grpo_trainer.logs import NEWS
from grpo_trainer.models.loading import weightless_model
from grpo_trainer.wire.weights import Manifest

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
    shared, in_parts = None, bool(config.single_copy)
    if config.single_copy is None:
        try:
            shared = _base_if_shareable(servers, config)
            in_parts = shared is None
        except (UserError, Refused) as error:
            log.warning("the trainer loads a base of its own, as it cannot share the server's: %s", error.cause)
    take_devices(servers, config, held, shared=in_parts or shared is not None)
    return LoraBridge(servers, config, SharedModel(servers.links[0], config.model_name) if in_parts else shared)


def _base_if_shareable(servers: Servers, config: TrainConfig) -> SharedModel | None:
    """The server's base, mapped; None if it can be mapped by a rank for each worker. Raises if it cannot be shared."""
    if torchrun_size() > 1:
        raise Unsupported(
            "torchrun has placed its ranks (--single-copy shares it if they are beside the workers)",
            code="base_not_shareable",
        )
    own = [device_id(each) for each in trainer_devices(servers.workers, config)]
    theirs = [each.device for each in servers.workers]
    if servers.several:
        raise Unsupported("there are several servers", code="base_not_shareable")
    if not set(own) <= set(theirs):
        raise Unsupported(
            f"it is on {', '.join(own)}, and the server on {', '.join(theirs)}", code="base_not_shareable"
        )
    if [device_id(each) for each in trainer_devices(servers.workers, config, shared=True)] != theirs:
        raise Unsupported("it does not see all of the server's GPUs", code="base_not_shareable")
    link = servers.links[0]
    if len(theirs) == 1:
        return SharedModel(link, config.model_name)
    # A refusal inside the ranks' collectives would end them, so one worker's tensors are tried before they start.
    outline = weightless_model(config.model_name, getattr(torch, link.served.dtype))
    mapped_views(outline, link.ask("export", list[Manifest])[0], cut=True)
    return None


def _open_in_place(servers: Servers, config: TrainConfig, held: ExitStack) -> Bridge:
    servers.attach(held)
    shared = None if config.names_a_bridge else _shared_if_possible(servers, config)
    take_devices(servers, config, held, shared=bool(config.single_copy) or shared is not None)
    if config.single_copy or shared:
        return SingleCopyBridge(servers, shared or SharedModel(servers.links[0], config.model_name))
    return (ColocatedBridge if config.colocate else BroadcastBridge)(servers, config)


def _shared_if_possible(servers: Servers, config: TrainConfig) -> SharedModel | None:
    own = [device_id(each) for each in trainer_devices(servers.workers, config)]
    theirs = [each.device for each in servers.workers]
    if servers.several or len(own) > 1 or theirs != own:
        where = map(", ".join, (own, theirs))
        log.info("chose broadcast, as the trainer is on %s, and the server's workers on %s", *where, extra=NEWS)
        return None
    try:
        shared = SharedModel(servers.links[0], config.model_name)
    except (UserError, Refused) as error:
        log.info("chose broadcast, as single-copy was refused: %s", error.cause, extra=NEWS)
        return None
    log.info("chose single-copy, as the trainer and the server are both on this host's %s", own[0], extra=NEWS)
    return shared


BRIDGES: dict[BridgeMode, Callable[[Servers, TrainConfig, ExitStack], Bridge]] = {
    "shared_vllm": _open_in_place,
    "lora_only": _open_lora,
    "lora_restart": _open_lora,
    "none": RestartBridge,
}
