"""Memory on the host that a GPU copies to and from at every step. It is allocated once, and pinned."""

import torch
from torch import Tensor

STAGED_VALUES = 2**24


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
