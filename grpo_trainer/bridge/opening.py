"""Opens the bridge that a config asks for."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from grpo_trainer.bridge.broadcast import BroadcastBridge, ColocatedBridge
from grpo_trainer.bridge.interface import Bridge
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import default_device, device_id
from grpo_trainer.bridge.placement import announce_memory
from grpo_trainer.bridge.restart import RestartBridge
from grpo_trainer.bridge.single_copy import SharedModel, SingleCopyBridge
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import Refused, UserError

log = logging.getLogger(__name__)


@contextmanager
def open_bridge(config: TrainConfig, resuming: bool = False) -> Iterator[Bridge]:
    with ExitStack() as held:
        yield _open(config, ServerLink(config.server_url, closed=resuming), held)


def _open(config: TrainConfig, link: ServerLink, held: ExitStack) -> Bridge:
    if config.weight_bridge_mode == "none":
        return RestartBridge(link, config, held)
    if config.weight_bridge_mode == "lora_restart":
        log.warning("lora_restart is lora_only here, as a swap needs no restart; start grpo-serve with --enable-lora")
    link.wait_for(config.model_name)
    held.enter_context(link.attached())
    chooses = not (config.uses_lora or config.colocate or config.single_copy or config.use_shared_memory)
    shared = _shared_if_possible(link, config.model_name) if chooses else None
    announce_memory(link, config, shared=config.single_copy or shared is not None)
    if config.uses_lora:
        from grpo_trainer.bridge.lora import LoraBridge  # peft takes a second to import.

        return LoraBridge(link, config)
    if config.colocate:
        return ColocatedBridge(link, config, held)
    if config.single_copy or shared:
        return SingleCopyBridge(link, shared or SharedModel(link, config.model_name))
    return BroadcastBridge(link, config, held)


def _shared_if_possible(link: ServerLink, model_name: str) -> SharedModel | None:
    own, theirs = device_id(default_device()), [each.device for each in link.workers]
    if theirs != [own]:
        log.info("chose broadcast, as the trainer is on %s, and the server's workers on %s", own, ", ".join(theirs))
        return None
    try:
        shared = SharedModel(link, model_name)
    except (UserError, Refused) as error:
        log.info("chose broadcast, as single-copy was refused: %s", str(error).rpartition("; ")[0] or error)
        return None
    log.info("chose single-copy, as the trainer and the server are both on this host's %s", own)
    return shared
