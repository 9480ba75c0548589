"""The trainer's end of a weight group."""

import logging
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_trainer.bridge.buckets import Bucket, plan_buckets
from grpo_trainer.bridge.channels import Channel, Collective, ExportedBucket
from grpo_trainer.bridge.deadline import Deadline
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import device_id, dtype_name, nccl_version, share
from grpo_trainer.config.training import BridgeOptions
from grpo_trainer.errors import PeerFailure, Refused, UserError
from grpo_trainer.net.ports import LOOPBACK, listen
from grpo_trainer.threads import in_background
from grpo_trainer.wire.transfers import OPEN_GROUP_PATH, UPDATE_PATH, Checksums, OpenGroup, Update
from grpo_trainer.wire.weights import Claim

log = logging.getLogger(__name__)

EXPLANATION_SECONDS = 2.0
"""A broken connection says little, so the server gets this long to give its own account."""


class Sender:
    def __init__(
        self, link: ServerLink, tensors: Mapping[str, Tensor], device: torch.device, options: BridgeOptions
    ) -> None:
        """Open the group. Only the tensors' names, dtypes and shapes matter here."""
        self._link = link
        self._device = device
        self._channel: Channel | None = None
        on_its_gpu = device.type == "cuda" and device_id(device) in [each.device for each in link.workers]
        address, listener = _rendezvous()
        self._group = group = OpenGroup(
            attempt=link.attempt,
            master_address=address,
            master_port=listener.getsockname()[1],
            world_size=1 + len(link.workers),
            backend="ipc" if options.colocate or on_its_gpu else "nccl" if device.type == "cuda" else "gloo",
            names=list(tensors),
            dtypes=[dtype_name(each.dtype) for each in tensors.values()],
            shapes=[tuple(each.shape) for each in tensors.values()],
            bucket_bytes=options.bucket_bytes,
            timeout=options.sync_timeout,
            nccl_version=nccl_version(device),
        )
        self._buckets = plan_buckets(group)
        self._join(listener)
        log.info(
            "the %s group is up, with %d worker(s); %d parameters are mapped, in %d bucket(s)%s",
            *(group.backend, len(link.workers), len(tensors), len(self._buckets)),
            "; NCCL refuses two ranks on one GPU, so they pass through one exported bucket" if on_its_gpu else "",
        )

    def send(self, tensors: Mapping[str, Tensor], checksums: Checksums) -> int:
        """Returns the bytes sent, once the server has found the same checksums. It must be paused."""
        assert self._channel is not None
        with self._while_serving(UPDATE_PATH, Update(self._link.attempt, checksums)) as deadline:
            size = min(self._group.bucket_bytes, max(each.size_bytes for each in self._buckets))
            spare = [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in range(2)]
            finish: Callable[[], None] = lambda: None  # noqa: E731
            for at, bucket in enumerate(self._buckets):
                buffer = _packed(bucket, tensors, spare[at % 2])  # While the one before is on its way.
                finish()
                finish = self._channel.start(buffer, deadline)
            finish()
        return sum(each.size_bytes for each in self._buckets)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def _join(self, listener: socket.socket) -> None:
        group, block = self._group, None
        # Left to itself, the store would listen on every interface.
        store = dist.TCPStore(
            group.master_address,
            group.master_port,
            is_master=True,
            wait_for_workers=False,
            timeout=timedelta(seconds=group.timeout),
            master_listen_fd=listener.detach(),
        )
        if group.backend == "ipc":
            block = torch.empty(group.bucket_bytes, dtype=torch.uint8, device=self._device)
            [group.exported_bucket] = share([block]).values()
        with self._while_serving(OPEN_GROUP_PATH, group) as deadline:
            deadline.wait(lambda: store.add(f"{group.group_name}/joined", 0) == group.world_size - 1, "the workers")
            if block is None:
                self._channel = deadline.call(lambda: Collective(store, group, 0, self._device), "the group")
            else:
                self._channel = ExportedBucket(store, group, 0, block)

    @contextmanager
    def _while_serving(self, path: str, request: Claim) -> Iterator[Deadline]:
        """Do our half of a request's work. Its failure ends our waiting, and its error is the one shown."""
        reply = in_background(lambda: self._link.post(path, request, timeout=None))

        def check() -> None:
            if reply.done():
                reply.result()

        deadline = Deadline(self._group.timeout, check)
        try:
            yield deadline
            deadline.wait(reply.done, "the server to confirm")
            reply.result()
        except (RuntimeError, TimeoutError) as error:
            wait([reply], EXPLANATION_SECONDS)
            if reply.done() and isinstance(reply.exception(), UserError | Refused):
                raise reply.exception() or error from None
            raise PeerFailure(
                f"The weights did not reach {self._link.peer} ({str(error).splitlines()[0]}); "
                "see its log, and if it is only slow, raise --sync-timeout."
            ) from None


def _packed(bucket: Bucket, tensors: Mapping[str, Tensor], spare: Tensor) -> Tensor:
    if len(bucket.slots) == 1:
        return tensors[bucket.slots[0].name].to(spare.device).reshape(-1).view(torch.uint8)
    for slot in bucket.slots:
        slot.view(spare).copy_(tensors[slot.name])
    return spare[: bucket.size_bytes]


def _rendezvous() -> tuple[str, socket.socket]:
    # Under torchrun, the variables belong to the trainer's own group.
    variables = {} if "TORCHELASTIC_RUN_ID" in os.environ else dict(os.environ)
    address, port = variables.get("MASTER_ADDR") or LOOPBACK, variables.get("MASTER_PORT") or "0"
    if not (port.isdecimal() and int(port) <= 65535):
        raise UserError(f"MASTER_PORT is '{port}'; give a port's number, or unset it.")
    return address, listen(address, int(port), "MASTER_PORT", host_flag="MASTER_ADDR")
