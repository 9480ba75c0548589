"""Connects a trainer to its servers, and picks the bridge that the flags and the hardware allow."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from grpo_trainer.base.devices import device_id
from grpo_trainer.base.gpus import torchrun_size
from grpo_trainer.base.logs import NEWS
from grpo_trainer.bridge.trainer.advice import advising
from grpo_trainer.bridge.trainer.bridge import Bridge
from grpo_trainer.bridge.trainer.broadcast import BroadcastBridge
from grpo_trainer.bridge.trainer.colocated import ColocatedBridge, put_to_sleep
from grpo_trainer.bridge.trainer.placement import Fit, take_devices, trainer_devices
from grpo_trainer.bridge.trainer.quantised import require_same_base, require_shareable
from grpo_trainer.bridge.trainer.restart import OwnedServer, RestartBridge
from grpo_trainer.bridge.trainer.serverless import ServerlessBridge
from grpo_trainer.bridge.trainer.servers import Servers
from grpo_trainer.bridge.trainer.single_copy import SharedStorage, SingleCopyBridge, mapped_views
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import Refused, Unsupported, UserError
from grpo_trainer.model.base import meta_model_of
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.net.waiting import FOR_EVER, Patience
from grpo_trainer.wire.weights import Manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Connection:
    """Attached servers and started ranks, which wait for a model."""

    config: TrainConfig
    servers: Servers
    ranks: Ranks
    fit: Fit
    spec: ModelSpec
    """The model to load, in the servers' dtype."""
    storage: SharedStorage | None
    """The server's memory, if the model's base is to lie in it."""
    owned: OwnedServer | None

    def load_model(self) -> Model:
        """Load the spec on every rank."""
        return Model.load(self.spec, self.ranks, self.storage.attachment if self.storage else None)

    def open_bridge(self, model: Model) -> Bridge:
        """Make the servers hold this model, and return the bridge that keeps it so."""
        bridge: Bridge
        if not self.config.has_servers:
            bridge = ServerlessBridge(self.servers, model)
        elif self.owned:
            bridge = RestartBridge(self.servers, model, self.owned)
        elif model.spec.lora:
            from grpo_trainer.bridge.trainer.lora import LoraBridge  # peft takes a second to import.

            bridge = LoraBridge(self.servers, model, self.config, shares_base=self.storage is not None)
        elif self.storage:
            bridge = SingleCopyBridge(self.servers, model, self.storage)
        elif self.config.bridge.colocate:
            bridge = ColocatedBridge(self.servers, model, self.config, self.fit.must_offload)
        else:
            bridge = BroadcastBridge(self.servers, model, self.config)
        with advising(self.servers, "adapt" if model.spec.lora else "replace"):
            bridge.open()
        return bridge


@contextmanager
def connect(config: TrainConfig, resuming: bool = False, patience: Patience = FOR_EVER) -> Iterator[Connection]:
    """Attach to the servers, and start the ranks. When `resuming`, the servers stay closed until `publish_as`."""
    with ExitStack() as stack:
        servers, ranks, owned = Servers(config, resuming, patience), Ranks(), None
        if not config.has_servers:
            spec = _spec_for(servers, config)
            yield Connection(config, servers, ranks, take_devices(servers, config, ranks, stack), spec, None, None)
            return
        if config.bridge.weight_bridge_mode == "lora_restart":
            log.warning(
                "lora_restart is lora_only here, as a swap needs no restart; start grpo-serve with --enable-lora"
            )
        if config.bridge.weight_bridge_mode == "none":
            owned = OwnedServer(servers, config, stack)
        else:
            servers.attach(stack)
        spec = _spec_for(servers, config)
        shares, storage = (False, None) if owned else _sharing(servers, config, spec, ranks)
        fit = take_devices(servers, config, ranks, stack, shares)
        if shares:
            with advising(servers, "share base" if spec.lora else "share"):
                storage = storage or SharedStorage(servers.links[0], spec, ranks)
            storage.prove()
        if config.bridge.colocate:  # The model needs their room.
            with advising(servers, "replace"):
                put_to_sleep(servers)
        yield Connection(config, servers, ranks, fit, spec, storage, owned)


@contextmanager
def open_bridge(config: TrainConfig, resuming: bool = False) -> Iterator[Bridge]:
    """Connect, load the model, and open its bridge."""
    with connect(config, resuming) as connection:
        yield connection.open_bridge(connection.load_model())


def _spec_for(servers: Servers, config: TrainConfig) -> ModelSpec:
    unadaptable = tuple({kind for link in servers.links for kind in link.served.unadaptable})
    lora = config.lora if config.uses_lora else None
    spec = ModelSpec(
        config.model_name, servers.dtype, lora, unadaptable, config.trust_remote_code, config.load_in_4bit
    ).with_start()
    images, image_size = _images_of(servers, config)
    spec = replace(spec, images=images, image_size=image_size, trains_tower=config.train_vision_tower)
    for link in servers.links:
        require_same_base(link, spec)
    if lora:
        from grpo_trainer.bridge.trainer.lora import require_adaptable

        with advising(servers, "adapt"):
            require_adaptable(servers, spec, lora)
    return spec


def _images_of(servers: Servers, config: TrainConfig) -> tuple[bool, int | None]:
    """Whether the model is shown images, and their size. The servers decide, so that both sides see the same."""
    served = {(link.served.images, link.served.image_size) for link in servers.links}
    images, size = next(iter(served), (bool(config.images), config.image_size))
    if len(served) > 1 or config.images not in (None, images) or config.image_size not in (None, size):
        cause = "The trainer and its servers differ in --images or --image-size"
        raise UserError(cause, "give each grpo-serve the same, and the trainer follows", code="flags_conflict")
    return images, size


def _sharing(servers: Servers, config: TrainConfig, spec: ModelSpec, ranks: Ranks) -> tuple[bool, SharedStorage | None]:
    """Whether the trainer will use the server's memory; and that memory, if it had to be mapped to find out."""
    if config.bridge.may_share_base:
        try:
            return True, _base_if_shareable(servers, config, spec, ranks)
        except (UserError, Refused) as error:
            log.warning("the trainer loads a base of its own, as it cannot share the server's: %s", error.cause)
    elif not (config.uses_lora or config.bridge.names_a_bridge):
        storage = _shared_if_possible(servers, config, spec, ranks)
        return storage is not None, storage
    return bool(config.bridge.single_copy), None


def _base_if_shareable(servers: Servers, config: TrainConfig, spec: ModelSpec, ranks: Ranks) -> SharedStorage | None:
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
    require_shareable(spec, len(theirs))
    if len(theirs) == 1:
        return SharedStorage(link, spec, ranks)
    # A refusal inside the ranks' collectives would end them, so one worker's tensors are tried before they start.
    meta = meta_model_of(spec)
    mapped_views(meta, link.ask("export", list[Manifest])[0], cut=True)
    return None


def _shared_if_possible(servers: Servers, config: TrainConfig, spec: ModelSpec, ranks: Ranks) -> SharedStorage | None:
    own = [device_id(each) for each in trainer_devices(servers.workers, config)]
    theirs = [each.device for each in servers.workers]
    if servers.several or len(own) > 1 or theirs != own:
        where = map(", ".join, (own, theirs))
        log.info("chose broadcast, as the trainer is on %s, and the server's workers on %s", *where, extra=NEWS)
        return None
    try:
        shared = SharedStorage(servers.links[0], spec, ranks)
    except (UserError, Refused) as error:
        log.info("chose broadcast, as single-copy was refused: %s", error.cause, extra=NEWS)
        return None
    log.info("chose single-copy, as the trainer and the server are both on this host's %s", own[0], extra=NEWS)
    return shared
