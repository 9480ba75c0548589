"""Attention over a pack by FlexAttention, which skips each tile of queries and keys that holds nothing.

It has not run on a GPU. So that a failure costs only speed, it is tried on the model's shapes before it is used.
"""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from grpo_trainer.model.internals import attention_kernel

log = logging.getLogger(__name__)

TILE_TOKENS = 128
SMALL_BLOCKS = {
    **{"BLOCK_M": 32, "BLOCK_N": 32, "num_stages": 1, "num_warps": 4},
    **{"BLOCK_M1": 16, "BLOCK_N1": 32, "BLOCK_M2": 32, "BLOCK_N2": 16},  # Those of the backward pass.
}
"""torch gives an RTX 30 or 40 card the A100's blocks, which for wide heads do not fit its shared memory."""
_options: dict[tuple[torch.device, torch.dtype, int], dict[str, Any]] = {}
"""The kernel's further arguments that the trial settled on, by device, dtype and head size."""


def is_supported(model: PreTrainedModel) -> bool:
    """A CPU has no backward pass for it. A model on its eager kernel does more than plain attention."""
    config = model.config.get_text_config()
    on_one_gpu = model.device.type == "cuda" and all(each.device == model.device for each in model.parameters())
    if not (on_one_gpu and attention_kernel(model) == "sdpa" and _allows_flex(model)):
        return False
    if getattr(config, "is_heterogeneous", False):  # Its layers differ in shape, and the trial is of one.
        return False
    heads = config.num_attention_heads
    channels = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return passes_trial(model.device, model.dtype, heads, key_heads, channels)


def oldest_seen(mask_function: Callable[..., Tensor], positions: Tensor) -> Tensor:
    """The first position that the model's own mask shows each token. One kernel then serves every window."""
    every, zero = torch.arange(int(positions.max()) + 1, device=positions.device), positions.new_zeros(())
    firsts = [mask_function(zero, zero, some[:, None], every[None]).byte().argmax(1) for some in every.split(2048)]
    return torch.cat(firsts)[positions]


def block_mask(ends: Tensor, positions: Tensor, oldest: Tensor) -> BlockMask:
    """Tiles are judged by their extremes, so no mask of the row's square is ever built."""
    length, device = len(ends), ends.device
    # The kernel reads whole tiles. Repeating the last token changes no extreme.
    tokens = torch.arange(length + -length % TILE_TOKENS, device=device).clamp(max=length - 1)
    ends, positions, oldest = (each[tokens].int() for each in (ends, positions, oldest))

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[key] >= oldest[query])

    (first, last), (least_end, most_end), (least_position, most_position), (least_oldest, most_oldest) = (
        each.view(-1, TILE_TOKENS).aminmax(dim=1) for each in (tokens, ends, positions, oldest)
    )
    some = (first <= last[:, None]) & (first[:, None] < most_end) & (most_position >= least_oldest[:, None])
    full = (last < first[:, None]) & (last[:, None] < least_end) & (least_position >= most_oldest[:, None])
    return BlockMask.from_kv_blocks(
        *_listed(some & ~full), *_listed(full), BLOCK_SIZE=TILE_TOKENS, mask_mod=sees, seq_lengths=(length, length)
    )


def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scaling: float | None = None) -> Tensor:
    """Attend within a pack. The three tensors are [1, head, token, channel].

    It keeps to the kernels that the trial compiled: one scale, one layout, and gradients for all inputs or for none.
    """
    if scaling is not None and not math.isclose(factor := scaling * math.sqrt(query.shape[-1]), 1):
        query = query * factor
    inputs = [each.contiguous() for each in (query, key, value)]
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    inputs = [each if each.requires_grad == learns else each.detach().requires_grad_(learns) for each in inputs]
    options = _options.get((query.device, query.dtype, query.shape[-1]), {})
    with torch.set_grad_enabled(learns):
        return _kernel()(*inputs, block_mask=mask, enable_gqa=True, **options)


@functools.cache
def passes_trial(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, channels: int) -> bool:
    """Compile the kernels and compare them with plain attention: with torch's own blocks, or else with small ones."""
    short, long = 3 * TILE_TOKENS + 5, 5 * TILE_TOKENS + 9
    for options in ({}, {"kernel_options": SMALL_BLOCKS}):
        _options[device, dtype, channels] = options
        try:
            # At the second length, torch compiles the kernel that serves all others.
            for length, learns in ((short, True), (long, True), (long, False)):
                shapes = [(1, count, length, channels) for count in (heads, key_heads, key_heads)]
                if not (error := _error(shapes, device, dtype, learns)) <= (1e-2 if dtype == torch.float32 else 0.05):
                    raise ArithmeticError(f"it is off by {error:.1g}")
            return True
        except Exception as failure:  # It needs Triton and a C compiler, and blocks that fit this GPU.
            cause = str(failure).strip().partition("\n")[0][:100] or repr(failure)
    del _options[device, dtype, channels]
    log.warning("FlexAttention does not work here (%s), so packs are attended to in slower blocks", cause)
    return False


def _allows_flex(model: PreTrainedModel) -> bool:
    try:
        model.get_correct_attn_implementation("flex_attention")
    except ValueError:
        return False
    return True


@torch.enable_grad()
def _error(shapes: list[tuple[int, int, int, int]], device: torch.device, dtype: torch.dtype, learns: bool) -> float:
    """The relative error of the output, and if it `learns` of its gradients, on two sequences in a row."""
    rng, length = torch.Generator(device).manual_seed(0), shapes[0][2]
    inputs = [torch.randn(each, generator=rng, device=device, dtype=dtype, requires_grad=learns) for each in shapes]
    tokens, cut = torch.arange(length, device=device), 2 * length // 3
    ends = torch.where(tokens < cut, cut, length)
    dense = (tokens <= tokens[:, None]) & (tokens[:, None] < ends)
    outputs = (
        attend(inputs[0], inputs[1], inputs[2], block_mask(ends, tokens % cut, torch.zeros_like(tokens))),
        scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], dense, enable_gqa=True),
    )
    found = [
        [each.detach(), *(torch.autograd.grad(each, inputs, inputs[0].detach()) if learns else ())] for each in outputs
    ]
    errors = [(ours - plain).float().norm() / plain.float().norm() for ours, plain in zip(*found, strict=True)]
    return float(torch.stack(errors).max())


@functools.cache
def _kernel() -> Callable[..., Tensor]:
    """Uncompiled it would hold the row's square in memory, so torch may not fall back on that."""
    return torch.compile(flex_attention, fullgraph=True)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each tile of queries: how many tiles of keys are marked, and all of them, with those first."""
    marks = tiles[None, None].int()
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()
