"""The ways that bytes go from the trainer, rank 0, to every worker."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_trainer.bridge.deadline import Deadline
from grpo_trainer.bridge.memory import synchronize
from grpo_trainer.wire.transfers import OpenGroup


class Channel(Protocol):
    def start(self, buffer: Tensor, deadline: Deadline) -> Callable[[], None]:
        """Begin to send the buffer, or to fill it. Returns a function that waits until that is done."""

    def close(self) -> None: ...


class Collective:
    """A group of its own, which neither side's default process group knows of."""

    def __init__(self, store: dist.Store, group: OpenGroup, rank: int, device: torch.device) -> None:
        store = dist.PrefixStore(group.group_name, store)
        self._backend: Any = (_nccl if group.backend == "nccl" else _gloo)(store, group, rank, device)

    def start(self, buffer: Tensor, deadline: Deadline) -> Callable[[], None]:
        work = self._backend.broadcast([buffer])

        def finish() -> None:
            deadline.wait(work.is_completed, "a bucket")
            work.wait()  # Raises its error, or orders the current stream after it.

        return finish

    def close(self) -> None:
        self._backend.abort()


class ExportedBucket:
    """One block that both sides map, filled and emptied in turn. NCCL refuses two ranks on one GPU."""

    def __init__(self, store: dist.Store, group: OpenGroup, rank: int, block: Tensor) -> None:
        self._store = dist.PrefixStore(group.group_name, store)
        self._workers = group.world_size - 1
        self._move = self._fill if rank == 0 else self._empty
        self._block = block[: group.bucket_bytes]  # One side may map more, rounded up.
        self._turn = 0

    def start(self, buffer: Tensor, deadline: Deadline) -> Callable[[], None]:
        for piece in buffer.split(len(self._block)):
            self._turn += 1
            self._move(piece, deadline)
        return lambda: None

    def close(self) -> None:
        del self._block

    def _fill(self, piece: Tensor, deadline: Deadline) -> None:
        self._block[: len(piece)].copy_(piece)
        synchronize(self._block.device)
        self._store.add("filled", 1)
        deadline.wait(lambda: self._store.add("emptied", 0) == self._turn * self._workers, "a bucket")

    def _empty(self, piece: Tensor, deadline: Deadline) -> None:
        deadline.wait(lambda: self._store.add("filled", 0) == self._turn, "a bucket")
        piece.copy_(self._block[: len(piece)])
        synchronize(piece.device)
        self._store.add("emptied", 1)


def _gloo(store: dist.Store, group: OpenGroup, rank: int, _device: torch.device) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=_own_address(group))]  # By default it takes the host's name.
    options._timeout = timedelta(seconds=group.timeout + 1)  # Our own deadline comes first, and says more.
    return gloo(store, rank, group.world_size, options)


def _nccl(store: dist.Store, group: OpenGroup, rank: int, device: torch.device) -> Any:
    if ip_address(_own_address(group)).is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # Else a peer's death would end this process.
    torch.cuda.set_device(device)
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=2 * group.timeout)
    backend = dist.ProcessGroupNCCL(store, rank, group.world_size, options)
    backend.eager_connect_single_device(device)  # Else the first broadcast would connect, with no deadline.
    return backend


def _own_address(group: OpenGroup) -> str:
    """The address from which this host reaches the trainer. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(group.master_address, group.master_port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)
        return route.getsockname()[0]
