"""Attention over a pack, with the model's own mask, such as a sliding window. It does not cost the row's square.

A GPU uses a block-sparse kernel if it can. Else the model's own takes a block of queries at a time, against their past.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from grpo_trainer.models.internals import attention_kernel, eager_attention, set_attention_kernel
from grpo_trainer.trainer import flex
from grpo_trainer.trainer.packing import Pack

BLOCK_TOKENS = 256
_NAME = "grpo_packed"
_current: ContextVar[tuple[Pack, str]] = ContextVar("pack and kernel")
"""Only for making masks. On CUDA, layers are computed again on autograd's thread, which does not see it."""


@dataclass(frozen=True)
class Blocks:
    """It stands where the model expects a mask."""

    keys: list[Tensor]
    masks: list[Tensor]
    eager: bool


@contextmanager
def packed_attention(model: PreTrainedModel, pack: Pack) -> Iterator[None]:
    """For the backward pass too, which may compute layers again."""
    own = attention_kernel(model)
    token = _current.set((pack, "flex" if len(pack.tokens) > BLOCK_TOKENS and flex.suits(model) else own))
    set_attention_kernel(model, _NAME)
    try:
        yield
    finally:
        set_attention_kernel(model, own)
        _current.reset(token)


def _mask(mask_function: Callable[..., Tensor], device: torch.device, **_: Any) -> Blocks | BlockMask:
    pack, kernel = _current.get()
    ends, positions = torch.tensor(pack.ends, device=device), torch.tensor(pack.positions, device=device)
    if kernel == "flex":
        return flex.block_mask(ends, positions, flex.oldest_seen(mask_function, positions))
    blocks, zero = Blocks([], [], kernel == "eager"), ends.new_zeros(())
    for start in range(0, len(ends), BLOCK_TOKENS):
        stop = min(start + BLOCK_TOKENS, len(ends))
        queries = torch.arange(start, stop, device=device)[:, None]
        keys = (ends[:stop] > start).nonzero().squeeze(1)
        allowed = mask_function(zero, zero, positions[queries], positions[keys][None])
        blocks.keys.append(keys)
        blocks.masks.append(((keys <= queries) & (queries < ends[keys]) & allowed)[None, None])
    return blocks


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Blocks | BlockMask, **options: Any
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, BlockMask):
        return flex.attend(query, key, value, attention_mask, options.get("scaling")).transpose(1, 2).contiguous(), None
    blocks = attention_mask
    kernel = eager_attention(module) if blocks.eager else AttentionInterface()["sdpa"]

    def attend(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
        keys, mask = keys.to(key.device), mask.to(key.device)
        if blocks.eager:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
        return kernel(module, queries, key.index_select(2, keys), value.index_select(2, keys), mask, **options)[0]

    # Keeping a long past for the backward pass, once for each block, would take memory by the square.
    outputs = [
        checkpoint(attend, *each, use_reentrant=False) if len(each[1]) > 2 * BLOCK_TOKENS else attend(*each)
        for each in zip(query.split(BLOCK_TOKENS, dim=2), blocks.keys, blocks.masks, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)
