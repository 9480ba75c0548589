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
from transformers import AutoConfig, AutoModelForCausalLM, Conv1D, PreTrainedConfig, PreTrainedModel

from grpo_trainer.base.model_files import base_of
from grpo_trainer.errors import UserError
from grpo_trainer.model.four_bit import FourBitLinear
from grpo_trainer.model.internals import in_stored_form


def load_config(model_name: str, trust_remote_code: bool = False) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(base_of(model_name), trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise _unloadable(model_name, error) from error


def load_model(
    model_name: str,
    dtype: torch.dtype,
    device: torch.device | str | dict[str, int] = "cpu",
    trust_remote_code: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Load a model with its weights. It is in eval mode, since dropout has no place in a ratio of probabilities."""
    try:
        kernel = attention_for(AutoConfig.from_pretrained(model_name, trust_remote_code=trust_remote_code))
        model, loading = AutoModelForCausalLM.from_pretrained(
            model_name,
            dtype=dtype,
            device_map=device,
            attn_implementation=kernel,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, ImportError, UnpicklingError, SafetensorError) as error:
        raise _unloadable(model_name, error) from error
    if missing := sorted(loading["missing_keys"]):  # transformers would fill them with random numbers.
        raise UserError(
            f"The files of '{model_name}' lack {missing[0]}",
            "give a whole causal language model",
            code="model_incomplete",
        )
    return model.eval()


def meta_model(model_name: str, dtype: torch.dtype, trust_remote_code: bool = False) -> PreTrainedModel:
    """A model whose parameters are on the meta device. Buffers, such as scaled RoPE frequencies, are real."""
    config = load_config(model_name, trust_remote_code)
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention_for(config), trust_remote_code=trust_remote_code
        )
    model.tie_weights()
    return model.eval()


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied tensor under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first_names.values()}


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """Those that an adapter may change: all but the output head."""
    head = model.get_output_embeddings()
    return {name: each for name, each in model.named_modules() if _is_plain_linear(each) and each is not head}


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
    remedy = "give a whole causal language model; vision models are not supported"
    return UserError(f"Cannot load '{model_name}' ({cause})", remedy, code="model_unloadable")


class MetaModel:
    """A model's tensors as transformers has them, for an engine that holds the model in a way of its own."""

    def __init__(self, model_name: str, dtype: torch.dtype, trust_remote_code: bool) -> None:
        self._model = meta_model(model_name, dtype, trust_remote_code)
        self.shapes = {name: tuple(each.shape) for name, each in distinct_tensors(self._model).items()}

    def as_stored(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """An engine's loader knows the tensors of a model's files, which for some models are not those in memory."""
        for name, tensor in tensors:
            if name in self._stored_unchanged:
                yield name, tensor
            else:
                yield from in_stored_form(self._model, {name: tensor}).items()

    @cached_property
    def _stored_unchanged(self) -> set[str]:
        """Found once, as every conversion searches the whole model, and the server is paused meanwhile."""
        tensors = distinct_tensors(self._model)
        stored = in_stored_form(self._model, dict(tensors))
        return {name for name, tensor in tensors.items() if stored.get(name) is tensor}


def attention_for(config: PreTrainedConfig) -> str | None:
    """transformers' default kernel leaves out the cap on attention scores, which vLLM applies."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def layer_number(name: str) -> int | None:
    """Of a module or a parameter; None outside the stack of layers."""
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else None
