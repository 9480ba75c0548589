"""Checksums that add up over shards, so that a tensor can be checked however an engine has cut it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from grpo_trainer.wire.transfers import Checksums
from grpo_trainer.wire.weights import Sentinels

_MODULUS = 2**64


def checksum(tensor: Tensor) -> tuple[int, int]:
    """The sum of the squares of the elements' float32 bit patterns. In a plain sum, small updates could cancel."""
    chunks = tensor.detach().reshape(-1).split(2**24 if tensor.is_cuda else 2**16)
    patterns = (chunk.float().view(torch.int32) for chunk in chunks)
    if tensor.is_cuda:
        return tensor.numel(), int(torch.stack([each.long().square_().sum() for each in patterns]).sum()) % _MODULUS
    # On a CPU, einsum is several times as fast. Tensor.numpy() would fix the storage's size, so it could not be parked.
    wide = (np.from_dlpack(each).astype(np.int64) for each in patterns)
    return tensor.numel(), sum(int(np.einsum("i,i", each, each)) for each in wide) % _MODULUS


def checksums(tensors: Mapping[str, Tensor]) -> Checksums:
    return {name: checksum(tensor) for name, tensor in tensors.items()}


def added(of_shards: Sequence[Checksums]) -> Checksums:
    """The checksums of whole tensors, from those of their shards."""
    parts = {name: [each[name] for each in of_shards if name in each] for name in of_shards[0]}
    return {
        name: (sum(size for size, _ in each), sum(value for _, value in each) % _MODULUS)
        for name, each in parts.items()
    }


def mismatches(sent: Checksums, held_by_workers: Sequence[Checksums]) -> list[str]:
    """The tensors of which the workers together do not hold whole, exact copies."""

    def matches(name: str) -> bool:
        count, expected = sent[name]
        parts = [held[name] for held in held_by_workers if name in held]
        copies, rest = divmod(sum(size for size, _ in parts), max(count, 1))
        return copies > 0 and not rest and (sum(value for _, value in parts) - copies * expected) % _MODULUS == 0

    return [name for name in sent if not matches(name)]


def bits_of(tensor: Tensor) -> Tensor:
    """As numbers, NaN would always differ, and the two zeros never."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def sentinel_cells(tensor: Tensor) -> Tensor:
    """A view of the first and the last element."""
    flat = tensor.detach().view(-1)
    return flat[:: max(len(flat) - 1, 1)]


@torch.no_grad()
def read_sentinels(tensors: Mapping[str, Tensor]) -> Sentinels:
    """The values of the cells that a trainer marks to prove that it shares each tensor."""
    return {name: sentinel_cells(tensor).tolist() for name, tensor in tensors.items()}
