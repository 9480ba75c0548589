"""The LoRA bridge: each version is a new adapter, which the server loads while it goes on generating."""

import logging

from safetensors.torch import save

from grpo_trainer.bridge.common.checksums import checksums
from grpo_trainer.bridge.trainer.bridge import Bridge
from grpo_trainer.bridge.trainer.broadcast import Sender
from grpo_trainer.bridge.trainer.quantised import require_same_base
from grpo_trainer.bridge.trainer.servers import ServerLink, Servers
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.config.training import LoraOptions
from grpo_trainer.errors import Unsupported, UserError
from grpo_trainer.model.base import meta_model_of
from grpo_trainer.model.lora import adapter_config, served_settings, served_tensors
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.wire.transfers import StageAdapter
from grpo_trainer.wire.weights import WEIGHTS_PATH, Abilities, WeightVersion

log = logging.getLogger(__name__)


class LoraBridge(Bridge):
    """Sends each version as a new adapter. Requests in flight keep the adapter that they began with."""

    pauses = False

    def __init__(self, servers: Servers, model: Model, config: TrainConfig, shares_base: bool) -> None:
        super().__init__(servers, model)
        self._rank = model.module.active_peft_config.r
        self._sender = None if shares_base else Sender(servers, model, config)
        self._base_checksums = self._sender.checksums() if self._sender else {}

    def open(self) -> None:
        super().open()
        tensors = served_tensors(self.model.module)
        log.info(
            "LoRA: mapped %d parameters of rank %d (%.1f MB a version), on a base that is %s",
            *(len(tensors), self._rank, sum(tensor.nbytes for tensor in tensors.values()) / 1e6),
            "the trainer's own" if self._sender else "shared with the server",
        )

    def holds_weights(self) -> bool:
        """The adapter lies in each rank's own memory, so it outlives the server and the other ranks."""
        return True

    def _prepare(self, link: ServerLink) -> None:
        """The server must hold the trainer's base."""
        _require_room(link, self._rank)
        require_same_base(link, self.model.spec)
        if self._sender and link.pristine:
            return link.verify(self._base_checksums)
        if self._sender:
            name = self.model.spec.name
            log.warning("an earlier trainer may have changed the server's weights; sending it those of %s", name)
            self._sender.connect(link)
            link.pause()
            self._sender.send([link], self._base_checksums)
        if link in self._servers.links:  # Before the first adapter, so that a refused one cannot leave the server torn.
            link.publish(WeightVersion(link.attempt, 0))

    def _stage(self, version: WeightVersion) -> int:
        file = save(tensors := served_tensors(self.model.module))
        request = StageAdapter(version.attempt, checksums(tensors), served_settings(self.model.module, tensors))

        def stage(link: ServerLink) -> int:
            link.upload(file)
            link.post(f"{WEIGHTS_PATH}/adapter", request)
            return len(file)

        return sum(self._servers.each(stage))

    def _deliver(self) -> int:
        """The publish itself switches to the staged adapter."""
        return 0


def require_adaptable(servers: Servers, spec: ModelSpec, options: LoraOptions) -> None:
    """Refuse an adapter that the model or a server cannot take, before anything is paused or loaded."""
    if spec.adapter:  # The servers hold it already.
        return
    adapter_config(options, meta_model_of(spec), spec.unadaptable)
    for link in servers.links:
        _require_room(link, options.lora_r)


def _require_room(link: ServerLink, rank: int) -> None:
    largest = link.served.max_lora_rank
    if largest == 0 and not link.ask("abilities", Abilities).adapts:
        raise Unsupported(f"{link.served.engine} has no LoRA for '{link.served.model}'", code="adapters_unsupported")
    if largest == 0:
        raise UserError(f"{link.peer} takes no adapters", "start it with --enable-lora", code="adapters_disabled")
    if largest is not None and rank > largest:
        raise UserError(
            f"{link.peer} takes adapters up to rank {largest}",
            f"start it with --max-lora-rank {rank}",
            code="adapter_rank_too_high",
        )
