"""What our shortcuts need to know about a transformers model."""

import re

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from grpo_trainer.models.internals import is_marked_stateful

_ATTENTION = {"full_attention", "sliding_attention"}


def base_of(model: PreTrainedModel) -> PreTrainedModel:
    """The model inside peft's wrapper, adapter included."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def keeps_plain_cache(model: PreTrainedModel) -> bool:
    """Whether its only state is a key and a value for each token, which can be copied, padded and cut."""
    config = model.config.get_text_config()
    attends = hasattr(config, "num_attention_heads")  # RWKV and xLSTM do not, and list no layer types.
    return attends and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION and not is_marked_stateful(model)


def can_be_packed(model: PreTrainedModel) -> bool:
    """False for what shows only in long rows, where a short trial would miss it."""
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", ""))
    by_longest = "'dynamic'" in rope or "'longrope'" in rope
    return keeps_plain_cache(model) and not by_longest and not getattr(config, "attn_temperature_tuning", False)


def final_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The output head, and what Granite, Cohere and Gemma do after it."""
    config, logits = model.config.get_text_config(), model.get_output_embeddings()(hidden)
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits


def attention_for(config: PreTrainedConfig) -> str | None:
    """transformers' default kernel leaves out the cap on attention scores, which vLLM applies."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def avoid_cudnn_attention() -> None:
    """Take cuDNN out of SDPA's choice, for this process.

    On an H100 or a B200 torch prefers it, and it builds a plan for each new shape, which nearly every pass of ours has.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def layer_number(name: str) -> int | None:
    """Of a module or a parameter; None outside the stack of layers."""
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else None
