"""The LoRA bridge: each version is a new adapter, which the server loads while it goes on generating."""

import logging
from collections.abc import Collection
from typing import Any

import peft
import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from grpo_trainer.bridge.base import ProbedBridge
from grpo_trainer.bridge.checksums import checksums
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.outbox import Outbox
from grpo_trainer.bridge.sender import Sender
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.bridge.single_copy import SharedModel
from grpo_trainer.config.checks import layer_indices
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import UserError
from grpo_trainer.models.architectures import layer_number
from grpo_trainer.models.files import canonical_name
from grpo_trainer.models.loading import linear_layers, weightless_model
from grpo_trainer.ranks import team
from grpo_trainer.ranks.stored import own_model
from grpo_trainer.wire.transfers import StageAdapter
from grpo_trainer.wire.weights import WEIGHTS_PATH, WeightVersion

log = logging.getLogger(__name__)


class LoraBridge(ProbedBridge):
    def __init__(self, servers: Servers, config: TrainConfig, shared: SharedModel | None) -> None:
        """Without `shared`, the trainer loads a base of its own."""
        self._servers, self._config = servers, config
        self._dtype: torch.dtype = getattr(torch, servers.served.dtype)
        ignored = {kind for link in servers.links for kind in link.served.unadaptable}
        self._settings = _settings(config, weightless_model(config.model_name, self._dtype), ignored)
        for link in servers.links:
            _require_room(link, config.lora_r)
        if shared:
            base = shared.proved()
            self._resume(servers.links[0])
        else:
            base = team.keep(own_model, config.model_name, servers.served.dtype)
            self._sender = Sender(servers, team.keep(Outbox, base), config)
            self._base_checksums = self._sender.checksums()
            servers.in_turn(self._welcome)
        super().__init__(servers, team.keep(_adapted, base, self._settings))
        self._settings.base_model_name_or_path = canonical_name(config.model_name)
        report = self._sync(self.version)
        log.info(
            "LoRA: mapped %d parameters of rank %d (%.1f MB a version), on a base that is %s",
            *(len(self._adapter()), config.lora_r, report.sent_bytes / 1e6),
            "shared with the server" if shared else "the trainer's own",
        )

    def holds_weights(self) -> bool:
        """The adapter lies in each rank's own memory, so it outlives the server and the other ranks."""
        return True

    def before_step(self) -> None:
        if self._config.lora_dropout:
            team.everywhere(_set_dropout, self.model, True)

    def _welcome(self, link: ServerLink) -> None:
        """It must hold the trainer's base."""
        _require_room(link, self._config.lora_r)
        if link.pristine:
            return link.verify(self._base_checksums)
        name = self._config.model_name
        log.warning("an earlier trainer may have changed the server's weights; sending it those of %s", name)
        self._sender.connect(link)
        link.pause()
        self._sender.send([link], self._base_checksums)
        if link in self._servers.links:
            self._resume(link)

    def _resume(self, link: ServerLink) -> None:
        """Before the first adapter, so that one that the engine refuses cannot leave the server torn."""
        link.publish(WeightVersion(link.attempt, 0))

    def _deliver(self, version: WeightVersion) -> int:
        if self._config.lora_dropout:  # The probe comes next, and must meet none.
            team.everywhere(_set_dropout, self.model, False)
        file, rank = save(tensors := self._adapter()), self._settings.r
        targets = sorted({name.split(".")[-3] for name in tensors})
        settings = {"r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
        request = StageAdapter(version.attempt, checksums(tensors), settings)

        def stage(link: ServerLink) -> int:
            link.upload(file)
            link.post(f"{WEIGHTS_PATH}/adapter", request)
            return len(file)

        return sum(self._servers.each(stage))

    def _adapter(self) -> dict[str, Tensor]:
        """Scaled and rounded here, so that the engine holds the very bits that were summed."""
        scale = self._settings.lora_alpha / self._settings.r
        tensors = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False)
        return {
            name: (each * scale if ".lora_B." in name else each).to("cpu", self._dtype)
            for name, each in tensors.items()
        }


def _require_room(link: ServerLink, rank: int) -> None:
    largest = link.served.max_lora_rank
    if largest == 0:
        raise UserError(f"{link.peer} takes no adapters", "start it with --enable-lora", code="adapters_disabled")
    if largest is not None and rank > largest:
        raise UserError(
            f"{link.peer} takes adapters up to rank {largest}",
            f"start it with --max-lora-rank {rank}",
            code="adapter_rank_too_high",
        )


def _adapted(base: PreTrainedModel, settings: peft.LoraConfig) -> PreTrainedModel:
    """The adapter is small, so every rank holds all of it, and begins with the leader's.

    It has the base's dtype, as in the server, and the optimizer keeps its float32 masters. A float32 adapter would
    make every layer keep a float32 copy of its input.
    """
    model = peft.get_peft_model(base, settings, autocast_adapter_dtype=False).eval()
    if mesh := team.current.mesh:
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            dist.broadcast(parameter.data, src=0, group=mesh.get_group())
    return model


def _set_dropout(model: PreTrainedModel, on: bool) -> None:
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.lora_dropout.train(on)


def _settings(config: TrainConfig, model: PreTrainedModel, ignored: Collection[str] = ()) -> peft.LoraConfig:
    """`ignored` are the kinds of layer on which a server would sample without the adapter."""
    layers = {name: each for name, each in linear_layers(model).items() if name.rpartition(".")[2] not in ignored}
    chosen = layers
    if kinds := [kind for listed in config.lora_target_modules for kind in listed.split(",")]:
        for kind in (each for each in kinds if each.rpartition(".")[2] in ignored):
            raise UserError(
                f"The server would ignore an adapter on {kind} when it decodes",
                "leave it out of --lora-target-modules, or serve with vLLM 0.35",
                code="adapter_target_ignored",
            )
        chosen = {name: layer for kind in kinds for name, layer in _of_kind(layers, kind).items()}
    if config.lora_layer_indices:
        count = model.config.get_text_config().num_hidden_layers
        wanted = layer_indices("lora_layer_indices", config.lora_layer_indices, count)
        chosen = {name: layer for name, layer in chosen.items() if layer_number(name) in wanted}
    return peft.LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=list(chosen),
        fan_in_fan_out=any(isinstance(each, Conv1D) for each in chosen.values()),
        task_type="CAUSAL_LM",
    )


def _of_kind(layers: dict[str, Any], kind: str) -> dict[str, Any]:
    """peft would pass over a mistyped name, as long as another one matches."""
    found = {name: layer for name, layer in layers.items() if kind == "all-linear" or f".{name}".endswith(f".{kind}")}
    if not found:
        kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        raise UserError(
            f"An adapter cannot change '{kind}'",
            f"give --lora-target-modules some of {kinds}",
            code="adapter_target_unknown",
        )
    return found
