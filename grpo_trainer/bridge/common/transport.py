"""How bytes go from the trainer to a server's workers: in buckets, through a channel, within a deadline."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_trainer.base.devices import synchronize
from grpo_trainer.base.threads import in_background
from grpo_trainer.bridge.common.shared_memory import aligned
from grpo_trainer.net.ports import address_towards, is_loopback
from grpo_trainer.wire.transfers import OpenGroup

Result = TypeVar("Result")

POLL_SECONDS = 0.0005


@dataclass(frozen=True)
class Deadline:
    """How long a transfer may be waited for."""

    seconds: float
    check: Callable[[], None]
    """Raises when there is no more point in waiting."""

    def wait(self, done: Callable[[], bool], what: str) -> None:
        end = time.monotonic() + self.seconds
        while not done():
            self.check()
            if time.monotonic() > end:
                raise TimeoutError(f"waited {self.seconds:g} s for {what}")
            time.sleep(POLL_SECONDS)

    def call(self, work: Callable[[], Result], what: str) -> Result:
        """For work that blocks in a library, where nothing can interrupt it."""
        future = in_background(work)
        self.wait(future.done, what)
        return future.result()


@dataclass(frozen=True)
class Slot:
    """One tensor's place in a bucket."""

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
    """Tensors that travel together, in one buffer."""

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


class Channel(Protocol):
    """Carries buckets from the trainer to a server's workers."""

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


def open_collective(
    store: dist.Store, group: OpenGroup, rank: int, device: torch.device, deadline: Deadline
) -> Collective:
    """Join the group, and make its connections within the deadline.

    NCCL connects its transports in the first broadcast, and blocks the caller meanwhile. So that one is a single byte,
    sent from a thread that can be left behind.
    """
    collective = deadline.call(lambda: Collective(store, group, rank, device), "the group")
    if group.warm_up:
        byte = torch.empty(1, dtype=torch.uint8, device=device)
        try:
            deadline.call(lambda: collective.start(byte, deadline), "the group's connections")()
        except BaseException:
            collective.close()
            raise
    return collective


class ExportedBucket:
    """Blocks that both sides map, filled and emptied in turn. NCCL refuses two ranks on one GPU."""

    def __init__(self, store: dist.Store, group: OpenGroup, end: Tensor | Callable[[int, int], None]) -> None:
        """A worker's `end` is its block. The trainer's fills every block with a span of the bucket."""
        self._store = dist.PrefixStore(group.group_name, store)
        self._group = group
        self._end = end
        self._turn = 0

    def start(self, buffer: Tensor, deadline: Deadline) -> Callable[[], None]:
        store, size, workers = self._store, self._group.bucket_bytes, self._group.world_size - 1
        for at, piece in enumerate(buffer.split(size)):
            self._turn += 1
            if isinstance(self._end, Tensor):
                deadline.wait(lambda: store.add("filled", 0) == self._turn, "a bucket")
                piece.copy_(self._end[: len(piece)])
                synchronize(piece.device)
                store.add("emptied", 1)
            else:
                self._end(at * size, len(piece))
                store.add("filled", 1)
                deadline.wait(lambda: store.add("emptied", 0) == self._turn * workers, "a bucket")
        return lambda: None

    def close(self) -> None:
        del self._end


def _gloo(store: dist.Store, group: OpenGroup, rank: int, _device: torch.device) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [
        gloo.create_device(hostname=address_towards(group.master_address))
    ]  # By default it takes the host's name.
    options._timeout = timedelta(seconds=group.timeout + 1)  # Our own deadline comes first, and says more.
    return gloo(store, rank, group.world_size, options)


def _nccl(store: dist.Store, group: OpenGroup, rank: int, device: torch.device) -> Any:
    # It holds for the whole process, and under torchrun the other ranks may be on other nodes.
    if is_loopback(address_towards(group.master_address)) and "TORCHELASTIC_RUN_ID" not in os.environ:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # Else a peer's death would end this process.
    torch.cuda.set_device(device)
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=2 * group.timeout)
    backend = dist.ProcessGroupNCCL(store, rank, group.world_size, options)
    backend.eager_connect_single_device(device)  # Else the first broadcast would make the communicator.
    return backend
