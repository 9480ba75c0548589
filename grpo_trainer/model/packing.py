"""Packs samples into one row without padding, and attends over such a row. A common prompt is there once.

The row is a prefix tree in depth-first order, so token j is in the past of token i exactly if j <= i < ends[j].
Attention keeps the model's own mask, such as a sliding window, and does not cost the row's square: a GPU uses a
block-sparse kernel if it can, and otherwise the model's kernel takes a block of queries at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from grpo_trainer.model import flex
from grpo_trainer.model.internals import attention_kernel, eager_attention, set_attention_kernel
from grpo_trainer.wire.episodes import Ints, Sample

BLOCK_TOKENS = 256
_NAME = "grpo_packed"


def _no_ints() -> Ints:
    return np.empty(0, np.int64)


@dataclass(eq=False)
class Pack:
    """Some samples as one row of tokens: a micro-batch."""

    samples: list[Sample] = field(default_factory=list)
    tokens: Ints = field(default_factory=_no_ints)
    positions: Ints = field(default_factory=_no_ints)
    """Of each token, within its own sequence."""
    ends: Ints = field(default_factory=_no_ints)
    """For each token, one past the last place in the row that attends to it."""
    predictors: Ints = field(default_factory=_no_ints)
    """For each trained token of each sample, where the token before it lies."""

    def repeated(self, values: list[float]) -> np.ndarray:
        """From a value for each sample, to one for each trained token."""
        return np.repeat(values, [len(sample.positions) for sample in self.samples])


def packs_of(samples: list[Sample], max_tokens: int) -> list[Pack]:
    """Cut samples into packs. Each pack is within the budget, or else holds one sample."""
    rows: list[list[tuple[Sample, int]]] = []
    width = 0
    for sample, shared in _in_tree_order(samples):
        if not rows or width + len(_inputs(sample)) - shared > max_tokens:
            rows.append([])
            width = shared = 0
        rows[-1].append((sample, shared))
        width += len(_inputs(sample)) - shared
    return [_laid_out(row) for row in rows]


def share_of(samples: list[Sample], rank: int, size: int) -> list[Sample]:
    """One rank's part of a step: an equal number of tokens to compute, as nearly as whole samples allow."""
    ordered = _in_tree_order(samples)
    costs = np.array([len(_inputs(sample)) + 1 - shared for sample, shared in ordered])
    middles = (costs.cumsum() - costs / 2) * size / max(costs.sum(), 1)
    return [sample for (sample, _), middle in zip(ordered, middles, strict=True) if int(middle) == rank]


def _in_tree_order(samples: list[Sample]) -> list[tuple[Sample, int]]:
    """Each with the number of tokens that it shares with the one before it."""
    # Big-endian bytes sort as the ids do, so common beginnings become neighbours.
    ordered = sorted(samples, key=lambda each: _inputs(each).astype(">i8").tobytes())
    shared = [_common_length(*map(_inputs, pair)) for pair in pairwise(ordered)]
    return list(zip(ordered, [0, *shared], strict=False))


def _laid_out(row: list[tuple[Sample, int]]) -> Pack:
    tokens = np.concatenate([_inputs(sample)[shared:] for sample, shared in row])
    positions, ends, predictors = np.empty_like(tokens), np.empty_like(tokens), []
    path, width = _no_ints(), 0  # The path is where each of a sample's tokens lies.
    for sample, shared in row:
        new = np.arange(width, width + len(_inputs(sample)) - shared)
        path, width = np.concatenate([path[:shared], new]), width + len(new)
        positions[new] = np.arange(shared, len(path))
        ends[path] = width
        predictors.append(path[sample.positions - 1])
    return Pack([sample for sample, _ in row], tokens, positions, ends, np.concatenate(predictors))


def _inputs(sample: Sample) -> Ints:
    """The tokens that predict a trained one. The last trained token, and all after it, are left out."""
    return sample.tokens[: sample.positions[-1]]


def _common_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


_current: ContextVar[tuple[Pack, str]] = ContextVar("pack and kernel")
"""Only for making masks. On CUDA, layers are computed again on autograd's thread, which does not see it."""


@dataclass(frozen=True)
class Blocks:
    """Each block of queries' keys and mask. It stands where the model expects a mask."""

    keys: list[Tensor]
    masks: list[Tensor]
    eager: bool


@contextmanager
def packed_attention(model: PreTrainedModel, pack: Pack) -> Iterator[None]:
    """Have the model attend within this pack. Stay inside for the backward pass, which may compute layers again."""
    own = attention_kernel(model)
    token = _current.set((pack, "flex" if len(pack.tokens) > BLOCK_TOKENS and flex.is_supported(model) else own))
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
