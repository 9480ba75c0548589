"""Offload to the host's memory, through pinned buffers: of an optimizer's state, or of all that a trainer holds."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from grpo_trainer.distributed.fsdp import local

STAGED_VALUES = 2**24
SLAB_BYTES = 2**26


def lasting_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A host buffer for copies from `device`. torch rounds pinned memory up, so `size` should be a power of two."""
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


class Staging:
    """Moves tensors between a device and ordinary host memory, a piece at a time, through one pinned buffer."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = lasting_buffer(STAGED_VALUES, torch.float32, device)

    def download(self, source: Tensor, total: Tensor, add: bool) -> None:
        """Copy a device's tensor into a float32 one on the host, or add it. A CPU is slow to add mixed dtypes."""
        for piece, part in _pieces(source.contiguous(), total):
            staged = self._buffer[: len(piece)].copy_(piece.float())
            (part.add_ if add else part.copy_)(staged)

    def upload(self, source: Tensor, target: Tensor) -> None:
        """Copy a host's tensor into a device's, rounding it first."""
        for piece, part in _pieces(source, target):
            part.copy_(self._buffer.view(part.dtype)[: len(piece)].copy_(piece))


def _pieces(first: Tensor, second: Tensor) -> "zip[tuple[Tensor, Tensor]]":
    return zip(first.view(-1).split(STAGED_VALUES), second.view(-1).split(STAGED_VALUES), strict=True)


class Offload:
    """Moves a trainer's state to the host and back, so that a server can have the GPU meanwhile.

    It empties storages and leaves the tensors, so FSDP and the optimizer keep theirs. None may be read meanwhile.
    """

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
