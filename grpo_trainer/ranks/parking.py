"""Moves a trainer's state to the CPU and back, so that a server can have the GPU meanwhile."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from grpo_trainer.ranks.sharding import local


class Parking:
    """It empties storages and leaves the tensors, so FSDP and the optimizer keep theirs. None may be read meanwhile."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._parked: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def park(self, device_type: str) -> None:
        for tensor in () if self._parked else self._tensors():
            storage = local(tensor).untyped_storage()
            if storage.nbytes() and storage.resizable() and storage.device.type == device_type:
                self._parked.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def fetch(self) -> None:
        while self._parked:
            storage, copy = self._parked.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
