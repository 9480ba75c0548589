"""LoRA as a property of a model: which layers get an adapter, and the adapter's tensors."""

from collections.abc import Collection
from typing import Any

import peft
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from grpo_trainer.config.checks import layer_indices
from grpo_trainer.config.training import LoraOptions
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import UserError
from grpo_trainer.model.loading import layer_number, linear_layers
from grpo_trainer.model.wrappers import is_wrapped


def adapter_config(config: LoraOptions, model: PreTrainedModel, ignored: Collection[str] = ()) -> peft.LoraConfig:
    """peft's settings for these flags. `ignored` are the kinds of layer that get no adapter."""
    layers = {name: each for name, each in linear_layers(model).items() if name.rpartition(".")[2] not in ignored}
    chosen = layers
    if kinds := [kind for listed in config.lora_target_modules for kind in listed.split(",")]:
        for kind in (each for each in kinds if each.rpartition(".")[2] in ignored):
            raise UserError(
                f"The server would ignore an adapter on {kind}",
                "leave it out of --lora-target-modules",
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


def with_adapter(base: PreTrainedModel, settings: peft.LoraConfig, ranks: Ranks) -> PreTrainedModel:
    """Put a new adapter on the base. It is small, so every rank holds all of it, and begins with the leader's.

    It has the base's dtype, as in the server, and the optimizer keeps its float32 masters. A float32 adapter would
    make every layer keep a float32 copy of its input.
    """
    targets = settings.target_modules
    model = peft.get_peft_model(base, settings, autocast_adapter_dtype=False).eval()
    if is_wrapped(base.config):  # peft has shortened them to endings, which a tower's layers have too.
        model.active_peft_config.target_modules = targets
    if mesh := ranks.mesh:
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            dist.broadcast(parameter.data, src=0, group=mesh.get_group())
    return model


def set_dropout(model: PreTrainedModel, on: bool) -> None:
    """Switch the adapter's dropout. The rest of the model stays in eval mode."""
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.lora_dropout.train(on)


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


def served_settings(model: PreTrainedModel, tensors: Collection[str]) -> dict[str, Any]:
    """The adapter_config.json that goes with `served_tensors`, which hold the scale already."""
    rank, targets = model.active_peft_config.r, sorted({name.split(".")[-3] for name in tensors})
    return {"r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}


def served_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """The adapter as a server gets it: scaled and rounded here, so that the engine holds the bits that were summed."""
    settings = model.active_peft_config
    scale = settings.lora_alpha / (settings.r**0.5 if settings.use_rslora else settings.r)
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {
        name: (tensor * scale if ".lora_B." in name else tensor).to("cpu", model.dtype)
        for name, tensor in tensors.items()
    }
