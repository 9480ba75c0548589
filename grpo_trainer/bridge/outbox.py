"""Each rank's part in a copy: it sums its shards, and gathers the whole tensors of one bucket at a time."""

import torch
from torch import Tensor, nn

from grpo_trainer.bridge.buckets import Bucket
from grpo_trainer.bridge.checksums import checksums
from grpo_trainer.bridge.memory import Block, device_id, share, synchronize
from grpo_trainer.errors import Unsupported
from grpo_trainer.models.loading import distinct_tensors
from grpo_trainer.ranks import team
from grpo_trainer.ranks.sharding import is_sharded, local, whole
from grpo_trainer.wire.transfers import Checksums


class Outbox:
    def __init__(self, model: nn.Module) -> None:
        self.tensors = distinct_tensors(model)
        self._spares: dict[int, Tensor] = {}
        self._exports: dict[bool, tuple[Tensor, Block]] = {}
        """By whether the block is in the host's memory."""

    def checksums(self) -> Checksums:
        """Of the shards, before any gathering, so that this is proved too."""
        leads = team.current.rank == 0
        return checksums({name: local(each) for name, each in self.tensors.items() if leads or is_sharded(each)})

    def pack(self, bucket: Bucket, turn: int) -> Tensor:
        """Two buffers take turns, so that the last bucket can still be on its way."""
        if len(bucket.slots) == 1:
            self._packed = whole(self.tensors[bucket.slots[0].name]).reshape(-1).view(torch.uint8)
            return self._packed
        if len(self._spares.get(turn % 2, ())) < bucket.size_bytes:
            self._spares[turn % 2] = torch.empty(bucket.size_bytes, dtype=torch.uint8, device=team.current.device)
        self._packed = self._spares[turn % 2][: bucket.size_bytes]
        for slot in bucket.slots:
            slot.view(self._packed).copy_(whole(self.tensors[slot.name]))
        return self._packed

    def clear(self) -> None:
        self._packed = torch.empty(0)
        if team.current.device.type == "cuda":  # A CPU's would cost their page faults again.
            self._spares.clear()

    def export(self, size_bytes: int, on_host: bool) -> tuple[str, Block] | Unsupported:
        """This rank's device, and a block that a worker beside it can map: on that device, or in the host's memory.

        A refusal is returned, since a rank that raised it would leave the other ranks for good.
        """
        if on_host not in self._exports:
            block = torch.empty(size_bytes, dtype=torch.uint8, device="cpu" if on_host else team.current.device)
            try:
                self._exports[on_host] = block, next(iter(share([block]).values()))
            except Unsupported as refusal:
                return Unsupported(
                    refusal.cause, refusal.remedy, code=refusal.code
                )  # Without the traceback, which holds the block.
        return device_id(team.current.device), self._exports[on_host][1]

    def fill_export(self, on_host: bool, start: int, length: int) -> None:
        self._exports[on_host][0][:length].copy_(self._packed[start : start + length])
        synchronize(team.current.device)
