"""A frozen linear layer in 4 bits, as in QLoRA (https://arxiv.org/abs/2305.14314). bitsandbytes does its arithmetic.

Its state is two plain tensors, `weight` and `scales`, so they are shared, summed and copied like any others.
bitsandbytes' own layer hides the scales in an attribute, and on some CPUs repacks the weight into a private copy that
passes no gradient.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from grpo_trainer.model.quantisation import BLOCK_SIZE

CPU_CHUNK_VALUES, GPU_CHUNK_VALUES = 2**16, 2**24
"""Whole numbers of blocks. On a CPU, quantising makes many float32 copies of what it is given."""


class FourBitLinear(nn.Linear):
    """`weight` has two values in each byte, row after row, and `scales` the largest magnitude of each block."""

    scales: Tensor

    def __init__(self, plain: nn.Linear, kind: str) -> None:
        """Take the place of a weightless layer."""
        super().__init__(plain.in_features, plain.out_features, bias=False, device="meta")
        self.kind, self.bias = kind, plain.bias
        self.compute_dtype = plain.weight.dtype
        """peft gives an adapter the dtype of this name."""
        values = plain.weight.numel()
        self.weight = nn.Parameter(torch.empty(-(-values // 2), 1, dtype=torch.uint8, device="meta"), False)
        self.register_buffer("scales", torch.empty(-(-values // BLOCK_SIZE), dtype=torch.float32, device="meta"))

    def forward(self, inputs: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        return matmul_4bit(inputs, self.weight, self._state(inputs.dtype), bias=self.bias)

    def dequantised(self) -> nn.Linear:
        """A plain layer that computes the same."""
        from bitsandbytes.functional import dequantize_4bit

        plain = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        plain.weight = nn.Parameter(dequantize_4bit(self.weight.data, self._state(self.compute_dtype)))
        plain.bias = self.bias
        return plain

    def _state(self, dtype: torch.dtype) -> Any:
        """Made for each use, since sharing moves the scales."""
        from bitsandbytes.functional import QuantState

        shape = torch.Size((self.out_features, self.in_features))
        return QuantState(self.scales, shape, blocksize=BLOCK_SIZE, quant_type=self.kind, dtype=dtype)


def four_bit_layers(model: nn.Module) -> dict[str, FourBitLinear]:
    return {name: each for name, each in model.named_modules() if isinstance(each, FourBitLinear)}


def quantised_chunks(weight: Tensor, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """A weight in NF4, as runs of packed bytes with their scales.

    The scales are not quantised in turn. That would subtract their mean, whose last bits differ from one process to
    the next, and vLLM expands them again anyway.
    """
    from bitsandbytes.functional import quantize_4bit

    for chunk in weight.reshape(-1).split(CPU_CHUNK_VALUES if device.type == "cpu" else GPU_CHUNK_VALUES):
        packed, state = quantize_4bit(chunk.to(device), blocksize=BLOCK_SIZE, quant_type="nf4")
        yield packed, state.absmax
