"""Loads and saves transformers models, the same way in every role."""

from pickle import UnpicklingError

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, Conv1D, PreTrainedConfig, PreTrainedModel

from grpo_trainer.errors import UserError
from grpo_trainer.models.architectures import attention_for
from grpo_trainer.models.files import trusts_remote_code


def load_config(model_name: str) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(model_name, trust_remote_code=trusts_remote_code())
    except (OSError, ValueError) as error:
        raise _unloadable(model_name, error) from error


def load_model(
    model_name: str, dtype: torch.dtype, device: torch.device | str | dict[str, int] = "cpu"
) -> PreTrainedModel:
    """In eval mode, since dropout has no place in a ratio of probabilities."""
    try:
        kernel = attention_for(AutoConfig.from_pretrained(model_name, trust_remote_code=trusts_remote_code()))
        model, loading = AutoModelForCausalLM.from_pretrained(
            model_name,
            dtype=dtype,
            device_map=device,
            attn_implementation=kernel,
            trust_remote_code=trusts_remote_code(),
            output_loading_info=True,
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


def weightless_model(model_name: str, dtype: torch.dtype) -> PreTrainedModel:
    """Parameters take no memory. Buffers, such as scaled RoPE frequencies, come from the model's own constructor."""
    config = load_config(model_name)
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention_for(config), trust_remote_code=trusts_remote_code()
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
    return {
        name: each for name, each in model.named_modules() if type(each) in (nn.Linear, Conv1D) and each is not head
    }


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
    return UserError(
        f"Cannot load '{model_name}' ({cause})", "give a whole causal language model", code="model_unloadable"
    )
