"""Faster ways to do a model's sums for one token a row. They read the model's own weights, and keep no copy."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from grpo_trainer.base.devices import avoid_cudnn_attention
from grpo_trainer.model.cpu_linear import use_cpu_linear
from grpo_trainer.model.internals import attention_kernel, set_attention_kernel

_NAME = "grpo_decoding"


def use_decoding_kernels(model: PreTrainedModel) -> None:
    if attention_kernel(model) == "sdpa" and model.is_backend_compatible():
        set_attention_kernel(model, _NAME)
    use_cpu_linear(model)
    avoid_cudnn_attention()


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Heads that share their keys go as one head's queries. transformers would copy the cache for each of them."""
    rows, heads, tokens, channels = query.shape
    by_head = options.get("position_bias") is not None or (attention_mask is not None and attention_mask.shape[1] > 1)
    if tokens > 1 or by_head:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, channels)
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
