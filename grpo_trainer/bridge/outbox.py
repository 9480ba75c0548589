"""Each rank's part in a copy: it sums its shards, and gathers the whole tensors of one bucket at a time."""

import torch
from torch import Tensor, nn

from grpo_trainer.bridge.buckets import Bucket
from grpo_trainer.bridge.checksums import checksums
from grpo_trainer.bridge.memory import Block, device_id, share, synchronize
from grpo_trainer.models.loading import distinct_tensors
from grpo_trainer.ranks import team
from grpo_trainer.ranks.sharding import is_sharded, local, whole
from grpo_trainer.wire.transfers import Checksums


class Outbox:
    def __init__(self, model: nn.Module) -> None:
        self.tensors = distinct_tensors(model)
        self._spares: dict[int, Tensor] = {}
        self._exported: tuple[Tensor, Block] | None = None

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

    def export(self, size_bytes: int) -> tuple[str, Block]:
        """This rank's device, and a block on it that a worker beside it can map."""
        if self._exported is None:
            block = torch.empty(size_bytes, dtype=torch.uint8, device=team.current.device)
            self._exported = block, next(iter(share([block]).values()))
        return device_id(team.current.device), self._exported[1]

    def fill_export(self, start: int, length: int) -> None:
        assert self._exported
        self._exported[0][:length].copy_(self._packed[start : start + length])
        synchronize(team.current.device)
