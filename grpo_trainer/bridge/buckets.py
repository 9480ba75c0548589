"""How tensors are packed into buckets. Both sides work it out from the same announcement."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from grpo_trainer.bridge.memory import aligned
from grpo_trainer.wire.transfers import OpenGroup


@dataclass(frozen=True)
class Slot:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset_bytes: int

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[self.offset_bytes : self.end_bytes].view(self.dtype).view(self.shape)


@dataclass
class Bucket:
    slots: list[Slot] = field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        return self.slots[-1].end_bytes


def plan_buckets(group: OpenGroup) -> list[Bucket]:
    """Whole tensors, in order. One that is larger than a bucket travels alone."""
    buckets: list[Bucket] = []
    for name, dtype_name, shape in zip(group.names, group.dtypes, group.shapes, strict=True):
        dtype = getattr(torch, dtype_name)
        slot = Slot(name, dtype, shape, aligned(buckets[-1].size_bytes) if buckets else 0)
        if buckets and slot.end_bytes <= group.bucket_bytes:
            buckets[-1].slots.append(slot)
        else:
            buckets.append(Bucket([Slot(name, dtype, shape, 0)]))
    return buckets
