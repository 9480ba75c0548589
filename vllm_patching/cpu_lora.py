"""Adapters on a CPU by plain matrix products.

vLLM's own kernels there copy an adapter's matrices once for each token, which costs more than the model does. They also
give a token that has no adapter the last slot's, if it shares a batch with one that has.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from vllm.lora.punica_wrapper import punica_cpu

NO_ADAPTER = -1


class PlainPunicaWrapper(punica_cpu.PunicaWrapperCPU):
    """Multiplies all of one adapter's tokens at once."""

    _tokens_by_slot: Sequence[tuple[int, Tensor | slice]] = ()

    def update_metadata(self, *arguments: Any, **options: Any) -> None:
        """Sort the batch's tokens by adapter, once for all layers."""
        super().update_metadata(*arguments, **options)
        slots = self.token_lora_indices
        present = slots.unique().tolist()
        self._tokens_by_slot = [
            (slot, slice(None) if len(present) == 1 else torch.nonzero(slots == slot)[:, 0])
            for slot in present
            if slot != NO_ADAPTER
        ]

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **_: Any,
    ) -> None:
        """Add the adapters' part to a layer's output `y`. A fused layer has an A and a B for each of its slices."""
        y, x = y.view(-1, y.shape[-1]), x.reshape(-1, x.shape[-1])
        for slot, tokens in self._tokens_by_slot:
            inputs, start = x[tokens], 0
            for a, b, width in zip(lora_a_stacked, lora_b_stacked, output_slices, strict=True):
                low_rank, part = linear(inputs, a[slot, 0]), y[:, start : start + width]
                if isinstance(tokens, slice):
                    part.addmm_(low_rank, b[slot, 0].T, alpha=scale)
                else:
                    part.index_add_(0, tokens, linear(low_rank, b[slot, 0]), alpha=scale)
                start += width


def use_plain_products() -> None:
    """Call before the model loads. vLLM finds the class by its name."""
    punica_cpu.PunicaWrapperCPU = PlainPunicaWrapper
