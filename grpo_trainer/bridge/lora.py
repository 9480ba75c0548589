"""The LoRA bridge: each version is a new adapter, which the server loads while it goes on generating."""

import logging
from contextlib import closing
from typing import Any

import peft
import torch
from safetensors.torch import save
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from grpo_trainer.architectures import layer_number
from grpo_trainer.bridge.base import ProbedBridge
from grpo_trainer.bridge.checksums import checksums
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.placement import place, trainer_devices
from grpo_trainer.bridge.sender import Sender
from grpo_trainer.bridge.single_copy import SharedModel
from grpo_trainer.config.checks import layer_indices
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import UserError
from grpo_trainer.model_files import canonical_name
from grpo_trainer.models import distinct_tensors, linear_layers, load_model, weightless_model
from grpo_trainer.wire.transfers import AdapterPart, StageAdapter
from grpo_trainer.wire.weights import WEIGHTS_PATH, WeightVersion

log = logging.getLogger(__name__)

PART_BYTES = 32 * 2**20


class LoraBridge(ProbedBridge):
    def __init__(self, link: ServerLink, config: TrainConfig) -> None:
        self._dtype: torch.dtype = getattr(torch, link.served.dtype)
        self._settings = _settings(config, weightless_model(config.model_name, self._dtype))
        _require_room(link, config.lora_r)
        base = SharedModel(link, config.model_name).proved() if config.single_copy else _own_base(link, config)
        if link.paused:  # Now, so that an adapter that the engine refuses cannot leave the server torn.
            link.publish(WeightVersion(link.attempt, 0))
        super().__init__(link, peft.get_peft_model(base, self._settings).eval())
        self._settings.base_model_name_or_path = canonical_name(config.model_name)
        report = self._sync(self.version)
        log.info(
            "LoRA: mapped %d parameters of rank %d (%.1f MB a version), on a base that is %s",
            *(len(self._adapter()), config.lora_r, report.sent_bytes / 1e6),
            "shared with the server" if config.single_copy else "the trainer's own",
        )

    def before_step(self) -> None:
        for module in self.model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.lora_dropout.train()

    def _deliver(self, version: WeightVersion) -> tuple[int, float]:
        self.model.eval()  # The probe comes next, and must meet no dropout.
        link, tensors = self._link, self._adapter()
        file = save(tensors)
        for offset in range(0, len(file), PART_BYTES):
            link.post(f"{WEIGHTS_PATH}/adapter_part", AdapterPart(link.attempt, offset, file[offset:][:PART_BYTES]))
        rank, targets = self._settings.r, sorted({name.split(".")[-3] for name in tensors})
        settings = {"r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
        link.post(f"{WEIGHTS_PATH}/adapter", StageAdapter(link.attempt, checksums(tensors), settings))
        return len(file), link.publish(version)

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
        raise UserError(f"{link.peer} takes no adapters; start it with --enable-lora.")
    if largest is not None and rank > largest:
        raise UserError(f"{link.peer} takes adapters up to rank {largest}; start it with --max-lora-rank {rank}.")


def _own_base(link: ServerLink, config: TrainConfig) -> PreTrainedModel:
    devices = trainer_devices(link.workers)
    base = load_model(config.model_name, getattr(torch, link.served.dtype))
    place(base, devices, config)
    tensors = distinct_tensors(base)
    if not link.pristine:
        log.warning(
            "an earlier trainer may have changed the server's weights; sending it those of %s", config.model_name
        )
        with closing(Sender(link, tensors, devices[0], config)) as sender:
            link.pause()
            sender.send(tensors, checksums(tensors))
    else:
        link.verify(tensors)
    return base


def _settings(config: TrainConfig, model: PreTrainedModel) -> peft.LoraConfig:
    layers = linear_layers(model)
    chosen = layers
    if kinds := [kind for listed in config.lora_target_modules for kind in listed.split(",")]:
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
        raise UserError(f"An adapter cannot change '{kind}'; give --lora-target-modules some of {kinds}.")
    return found
