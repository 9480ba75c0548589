"""Moves a trainer's state to the CPU and back, so that a server can have the GPU meanwhile."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from grpo_trainer.ranks.host_memory import lasting_buffer
from grpo_trainer.ranks.sharding import local

SLAB_BYTES = 2**26


class Parking:
    """It empties storages and leaves the tensors, so FSDP and the optimizer keep theirs. None may be read meanwhile."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._slabs: list[Tensor] = []
        """The host's memory, kept from step to step. Storages lie in it end to end."""
        self._parked: list[tuple[torch.UntypedStorage, int, int]] = []
        """Each emptied storage, with its place in the slabs and its size."""

    def hold(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        """From now on, park these."""
        self._tensors = tensors

    def park(self, device_type: str) -> None:
        start = 0
        for tensor in () if self._parked else self._tensors():
            storage = local(tensor).untyped_storage()
            if (size := storage.nbytes()) and storage.resizable() and storage.device.type == device_type:
                for on_device, on_host in self._pieces(storage, start):
                    on_host.copy_(on_device, non_blocking=True)
                storage.resize_(0)  # Whatever reuses the block comes after the copy, on the same stream.
                self._parked.append((storage, start, size))
                start += size
        torch.cuda.empty_cache()  # It waits for the copies.

    def fetch(self) -> None:
        while self._parked:
            storage, start, size = self._parked[-1]
            storage.resize_(size)
            for on_device, on_host in self._pieces(storage, start):
                on_device.copy_(on_host, non_blocking=True)
            self._parked.pop()

    def _pieces(self, storage: torch.UntypedStorage, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        """A storage's bytes, cut where the slabs end, each with its place on the host."""
        rest = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        while len(rest):
            slab, offset = divmod(start, SLAB_BYTES)
            if slab == len(self._slabs):
                self._slabs.append(lasting_buffer(SLAB_BYTES, torch.uint8, storage.device))
            size = min(len(rest), SLAB_BYTES - offset)
            yield rest[:size], self._slabs[slab][offset : offset + size]
            rest, start = rest[size:], start + size
