"""How large the embedded engine's passes may be, and how many tokens its KV cache may hold."""

import logging

import psutil
import torch
from transformers import PreTrainedModel

from grpo_trainer.engines.embedded.sampler import LOGITS_PER_TRUNCATION

log = logging.getLogger(__name__)

MAX_ROWS = 256
MAX_PREFILL_TOKENS = 8192
DEFAULT_CACHE_SHARE = 0.1
"""Of the device's memory, on a CPU or where the engine was given no share."""


def cache_budget(model: PreTrainedModel, gpu_share: float | None) -> int:
    """The tokens that the cache may hold, padding included: what the weights and a pass leave of the share."""
    memory = _device_memory(model.device)
    if gpu_share is None:
        return int(memory * DEFAULT_CACHE_SHARE / _token_bytes(model))
    weights = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    fixed = weights + _pass_bytes(model)
    tokens = int((memory * gpu_share - fixed) / _token_bytes(model))
    if tokens < MAX_PREFILL_TOKENS:
        tokens = MAX_PREFILL_TOKENS
        log.warning(
            "--gpu-memory-utilization %g leaves too little for a cache, so the server may take up to %.2f of the GPU",
            *(gpu_share, (fixed + tokens * _token_bytes(model)) / memory),
        )
    log.info("the cache may hold %d tokens (%.2f GB)", tokens, tokens * _token_bytes(model) / 1e9)
    return tokens


def _token_bytes(model: PreTrainedModel) -> int:
    """The size of one token's keys and values, in all layers."""
    config, numbers = model.config.get_text_config(), 0
    for number in range(config.num_hidden_layers):
        layer = config.per_layer_config[number] if getattr(config, "is_heterogeneous", False) else config
        heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
        head_size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
        numbers += 2 * heads * head_size
    return numbers * model.dtype.itemsize


def _pass_bytes(model: PreTrainedModel) -> int:
    """An estimate of a step's scratch memory: one layer of the largest prefill, and sampling for the most rows."""
    config, width = model.config.get_text_config(), model.dtype.itemsize
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * config.hidden_size  # Some configs have none, and some a list.
    prefill = MAX_PREFILL_TOKENS * (4 * config.hidden_size + 3 * inner) * width
    # The graphs' outputs and the batch's copy of them; then the float32 logits, log-probs and padded probabilities.
    logits = MAX_ROWS * config.vocab_size * (4 * width + 3 * 4)
    sort = 32 * min(LOGITS_PER_TRUNCATION, MAX_ROWS * config.vocab_size)
    return prefill + logits + sort


def _device_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
