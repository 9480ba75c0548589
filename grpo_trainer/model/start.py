"""Where a LoRA run starts: from a new adapter, or from one that peft has saved, whatever class loaded its base."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pickle import UnpicklingError
from typing import NamedTuple

import peft
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.base.adapter_files import damaged, lora_layer, merge_first, read_adapter
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import UserError, listed
from grpo_trainer.model.loading import linear_layers
from grpo_trainer.model.lora import adapter_config, with_adapter
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.model.wrappers import is_wrapped, present_name

log = logging.getLogger(__name__)

_PREFIX = "base_model.model."
_WRAPPERS = ("model", "language_model")
"""The parts of a layer's name that depend on the class, and the release of transformers, that loaded the model."""


class Adapted(NamedTuple):
    """A base with an adapter on it."""

    module: PreTrainedModel
    as_it_began: Callable[[], AbstractContextManager[None]]
    """Within this block the module computes as it did before any training: the reference for KL."""


def adapted(spec: ModelSpec, base: PreTrainedModel, ranks: Ranks) -> Adapted:
    """Put the spec's adapter on the base: the saved one, or else a new one. `base` may be a meta model."""
    assert spec.lora
    if spec.adapter:
        start = _Start(spec.adapter, base, ranks, spec.lora.lora_dropout, spec.unadaptable)
        return Adapted(start.module, start.restored)
    module = with_adapter(base, adapter_config(spec.lora, base, spec.unadaptable), ranks)
    return Adapted(module, module.disable_adapter)


class _Start:
    """A model whose adapter is at first a saved one. It keeps that one's tensors, as the reference for KL."""

    def __init__(
        self, folder: str, base: PreTrainedModel, ranks: Ranks, dropout: float, unadaptable: Collection[str]
    ) -> None:
        read_adapter(folder)
        if changed := changed_in_towers(folder, base):
            raise merge_first(folder, f"it changes a tower, by {changed[0]}")
        settings, tensors = load_adapter(folder, base, adaptable := linear_layers(base))
        for layer in settings.target_modules:
            if layer not in adaptable:
                raise merge_first(folder, f"it changes {layer}, which is no inner linear layer of the language model")
            if layer.rpartition(".")[2] in unadaptable:
                raise merge_first(folder, f"the engine would ignore its change to {layer}")
        settings.lora_dropout, settings.task_type, settings.inference_mode = dropout, "CAUSAL_LM", False
        settings.init_lora_weights, settings.eva_config, settings.revision = True, None, None
        settings.modules_to_save = settings.trainable_token_indices = None  # They have matched nothing.
        self.module = with_adapter(base, settings, ranks)

        self._saved: dict[str, Tensor] = {}
        for name, parameter in self._parameters().items():
            tensor = tensors.get(key := name.replace(".default.", "."))
            if tensor is None or tensor.shape != parameter.shape:
                raise base_differs(folder, base, f"it has no {key} of the shape {tuple(parameter.shape)}")
            self._saved[name] = tensor.to(parameter.dtype)
        device = "cpu" if base.device.type == "meta" else base.device
        copies = {name: tensor.to(device, copy=True) for name, tensor in self._saved.items()}
        self.module.load_state_dict(copies, strict=False, assign=True)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Compute with the saved adapter within the block. The trained one is put back untouched."""
        parameters = self._parameters()
        trained = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = self._saved[name].to(parameter.device)
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.data = trained[name]

    def _parameters(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.module.named_parameters() if ".lora_" in name}


def load_adapter(
    folder: str, base: PreTrainedModel, kept: Collection[str]
) -> tuple[peft.PeftConfig, dict[str, Tensor]]:
    """An adapter's settings and tensors, under the names that its layers have in `base`.

    Outside the `kept` layers, LoRA matrices that add nothing are left out, such as a tower's after training on text.
    """
    settings, stored = _read(folder)
    modules = dict(base.named_modules())
    names = {_bare(name): name for name in modules if name}
    tensors = {_renamed(key, names, modules): tensor for key, tensor in stored.items()}
    if not isinstance(settings, peft.LoraConfig) or settings.target_parameters:
        return settings, tensors

    layers = {key.removeprefix(_PREFIX).partition(".lora_")[0] for key in tensors if ".lora_" in key}
    for layer in linear_layers(base):  # peft would leave such a layer as it was, and say nothing.
        if layer not in layers and check_target_module_exists(settings, layer):
            raise base_differs(folder, base, f"it is meant for {layer} too, and has no tensors for it")
    ups = {lora_layer(key): tensor for key, tensor in tensors.items() if key.endswith(".lora_B.weight")}
    if idle := sorted(layer for layer in layers - set(kept) if layer in ups and not ups[layer].any()):
        log.info("%s changes nothing in %s, so those layers get no adapter", folder, listed(idle))
    settings.target_modules = sorted(layers - set(idle))
    settings.exclude_modules = settings.layers_to_transform = settings.layers_pattern = None
    if unknown := [layer for layer in settings.target_modules if layer not in modules]:
        raise base_differs(folder, base, f"that has no {unknown[0]}")
    return settings, {key: tensor for key, tensor in tensors.items() if lora_layer(key) not in idle}


def changed_in_towers(folder: str, base: PreTrainedModel) -> list[str]:
    """The adapter's tensors that change a tower which `base` has dropped. LoRA changes nothing while its B is zero."""
    if not is_wrapped(base.config):
        return []
    tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in _read(folder)[1].items()}
    return [
        name
        for name, tensor in tensors.items()
        if present_name(base, name) is None and ".lora_A." not in name and (".lora_B." not in name or tensor.any())
    ]


def base_differs(folder: str, base: PreTrainedModel, fault: object) -> UserError:
    """The refusal of an adapter that was made for another model."""
    return UserError(
        f"Cannot put {folder} on '{base.name_or_path}' ({' '.join(str(fault).split())[:200]})",
        "name its own base in its adapter_config.json, or give that to grpo-merge as --model",
        code="adapter_base_differs",
    )


def _read(folder: str) -> tuple[peft.PeftConfig, dict[str, Tensor]]:
    """The tensors are copies, since a mapped file would change under a long run if it were saved again."""
    try:
        settings = peft.PeftConfig.from_pretrained(folder)
        stored = {key: torch.clone(tensor) for key, tensor in peft.load_peft_weights(folder, device="cpu").items()}
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise damaged(folder, error) from None
    if broken := [key for key, tensor in stored.items() if not tensor.isfinite().all()]:
        raise damaged(folder, f"{listed(broken)} is not finite")
    return settings, stored


def _renamed(key: str, names: dict[str, str], modules: Collection[str]) -> str:
    """The key, with the longest start of it that is a module spelt as the base spells that module."""
    parts = key.removeprefix(_PREFIX).split(".")
    for length in range(len(parts) - 1, 0, -1):
        start = ".".join(parts[:length])
        if name := start if start in modules else names.get(_bare(start)):
            return ".".join([_PREFIX + name, *parts[length:]])
    return key


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
