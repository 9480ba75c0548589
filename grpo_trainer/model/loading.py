"""Loads transformers models in the same way in every role: with their weights, or as meta models without."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pickle import UnpicklingError
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, Conv1D, PreTrainedConfig, PreTrainedModel

from grpo_trainer.base.model_files import base_of, weight_files
from grpo_trainer.errors import UserError
from grpo_trainer.model.four_bit import FourBitLinear
from grpo_trainer.model.internals import float32_names, has_frozen_quantised_layers, in_stored_form
from grpo_trainer.model.wrappers import auto_class, is_wrapped, language_modules, without_towers
from grpo_trainer.wire.limits import TOKENS_A_SEQUENCE


def load_config(model_name: str, trust_remote_code: bool = False) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(base_of(model_name), trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise _unloadable(model_name, error) from error


def context_length(model_name: str, trust_remote_code: bool = False) -> int:
    """The most tokens that the model can read, or else our own limit."""
    config = load_config(model_name, trust_remote_code).get_text_config()
    return getattr(config, "max_position_embeddings", None) or TOKENS_A_SEQUENCE


def load_model(
    model_name: str,
    dtype: torch.dtype,
    device: torch.device | str | dict[str, int] = "cpu",
    trust_remote_code: bool = False,
    towers: bool = False,
    images: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Load a model with its weights. It is in eval mode, since dropout has no place in a ratio of probabilities.

    A wrapper keeps all of its `towers` if asked, or the one for `images`.
    """
    try:
        config = AutoConfig.from_pretrained(model_name, trust_remote_code=trust_remote_code)
        model, loading = auto_class(config).from_pretrained(
            model_name,
            dtype=dtype,
            device_map=device,
            attn_implementation=attention_for(config),
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, ImportError, UnpicklingError, SafetensorError) as error:
        raise _unloadable(model_name, error) from error
    if is_wrapped(config) and not weight_files(model_name):
        raise UserError(
            f"'{model_name}' has no safetensors files, from which a checkpoint would take its towers",
            "save it again with transformers",
            code="model_unloadable",
        )
    if not towers:
        without_towers(model, images)
    # transformers would fill them with random numbers.
    if missing := sorted(model.state_dict().keys() & loading["missing_keys"]):
        raise UserError(
            f"The files of '{model_name}' lack {missing[0]}",
            "give a whole causal language model",
            code="model_incomplete",
        )
    for parameter in () if has_frozen_quantised_layers(model) else model.parameters():
        if parameter.dtype == torch.bfloat16:  # MXFP4 experts are dequantised to it, whatever the model's dtype.
            parameter.data = parameter.data.to(dtype)
    return model.eval()


def meta_model(
    model_name: str, dtype: torch.dtype, trust_remote_code: bool = False, images: bool = False
) -> PreTrainedModel:
    """A model whose parameters are on the meta device. Buffers, such as scaled RoPE frequencies, are real."""
    config = load_config(model_name, trust_remote_code)
    with init_empty_weights(include_buffers=False):
        model = auto_class(config).from_config(
            config, dtype=dtype, attn_implementation=attention_for(config), trust_remote_code=trust_remote_code
        )
    without_towers(model, images).tie_weights()
    for name, buffer in model.named_buffers():  # In 16 bits, a router's bias would choose other experts.
        if any(part in name for part in float32_names(model)):
            buffer.data = buffer.float()
    return model.eval()


def round_to(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Convert the tensors that a checkpoint holds, but for those that transformers keeps in float32."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(part in name for part in float32_names(model)):
            tensor.data = tensor.data.to(dtype)


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied tensor under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first_names.values()}


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """Those that an adapter may change: the language model's, but for the output head."""
    chosen = language_modules(model) - {model.get_output_embeddings()}
    return {name: each for name, each in model.named_modules() if _is_plain_linear(each) and each in chosen}


def _is_plain_linear(module: nn.Module) -> bool:
    """Other subclasses of Linear, such as a router, may compute something else."""
    from_bitsandbytes = isinstance(module, nn.Linear) and type(module).__module__.startswith("bitsandbytes.")
    return from_bitsandbytes or type(module) in (nn.Linear, Conv1D, FourBitLinear)


def _unloadable(model_name: str, error: Exception) -> UserError:
    if "trust_remote_code" in str(error):
        return UserError(
            f"'{model_name}' comes with code of its own",
            "read it, and then pass --trust-remote-code",
            code="remote_code_untrusted",
        )
    if isinstance(error, UnpicklingError):
        return UserError(
            f"The weights of '{model_name}' are a pickle that would run code",
            "use safetensors files",
            code="pickled_weights",
        )
    cause = str(error).strip().splitlines()[0]
    remedy = "give a whole causal language model"
    return UserError(f"Cannot load '{model_name}' ({cause})", remedy, code="model_unloadable")


_NESTED_TOWERS = ("siglip_vision_model", "clip_vision_model")
"""Published files have a level `vision_model` in these, which transformers drops in loading and does not put back."""


class MetaModel:
    """A model's tensors as transformers has them, for an engine that holds the model in a way of its own."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.shapes = {name: tuple(each.shape) for name, each in distinct_tensors(model).items()}
        self.dtypes = {name: each.dtype for name, each in model.state_dict().items()}

    def as_stored(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """An engine's loader knows the tensors of a model's files, which for some models are not those in memory."""
        for name, tensor in tensors:
            if name in self._renamed:
                yield self._renamed[name], tensor
            else:
                yield from in_stored_form(self._model, {name: tensor}).items()

    @property
    def stored_names(self) -> dict[str, str]:
        """Each tensor's name in a file, by all its names in the model. One that is stored in pieces keeps its own."""
        return {name: self._renamed.get(name, name) for name in self.dtypes}

    @cached_property
    def _renamed(self) -> dict[str, str]:
        """Found once, as every conversion searches the whole model, and the server is paused meanwhile."""
        tensors = self._model.state_dict()
        keys = {id(each): key for key, each in in_stored_form(self._model, dict(tensors)).items()}
        renamed = {name: keys[id(each)] for name, each in tensors.items() if id(each) in keys}
        if getattr(getattr(self._model.config, "vision_config", None), "model_type", None) not in _NESTED_TOWERS:
            return renamed
        return {
            name: re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", renamed[name]) for name in renamed
        }


def attention_for(config: PreTrainedConfig) -> str | None:
    """transformers' default kernel leaves out the cap on attention scores, which vLLM applies."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def layer_number(name: str) -> int | None:
    """Of a module or a parameter; None outside the stack of layers."""
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else None
