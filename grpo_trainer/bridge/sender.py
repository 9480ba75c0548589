"""The trainer's end of the weight groups. Each server has one of its own, so that its death leaves the others whole."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch.distributed as dist
from torch import Tensor

from grpo_trainer.bridge.buckets import plan_buckets
from grpo_trainer.bridge.channels import Channel, ExportedBucket, open_collective
from grpo_trainer.bridge.checksums import added
from grpo_trainer.bridge.deadline import Deadline
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import Block, device_id, dtype_name, nccl_cumem, nccl_version
from grpo_trainer.bridge.outbox import Outbox
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import PeerFailure, Refused, Unsupported, UserError, is_unsupported
from grpo_trainer.net.ports import address_towards, is_loopback, listen
from grpo_trainer.ranks import team
from grpo_trainer.threads import in_background
from grpo_trainer.wire.transfers import OPEN_GROUP_PATH, UPDATE_PATH, Checksums, OpenGroup, Update
from grpo_trainer.wire.weights import Claim

log = logging.getLogger(__name__)

EXPLANATION_SECONDS = 2.0
"""A broken connection says little, so the server gets this long to give its own account."""


class Sender:
    def __init__(self, servers: Servers, outbox: Outbox, options: TrainConfig) -> None:
        self._servers = servers
        self._outbox = outbox
        self._options = options
        self._channels: dict[ServerLink, Channel] = {}
        self._store: dist.TCPStore | None = None
        self._groups_opened = 0

    def checksums(self) -> Checksums:
        return added(team.on_each(self._outbox.checksums))

    def connect(self, link: ServerLink) -> None:
        """Open the server's group, until the link ends. Without CUDA IPC, a bucket on a shared GPU takes a detour."""
        try:
            self._connect(link, on_host=False)
        except (Unsupported, Refused) as error:
            if not (is_unsupported(error) and self._is_beside(link)):
                raise
            self._connect(link, on_host=True)  # If the refusal was not about CUDA IPC, it comes again.
            log.warning("the weights pass through the host's memory, which is slower: %s", error.cause)

    def _connect(self, link: ServerLink, on_host: bool) -> None:
        store, group = self._rendezvous(), self._group_for(link, on_host)
        self._buckets = plan_buckets(group)
        request = self._post(link, OPEN_GROUP_PATH, group)
        with request.explained() as deadline:
            deadline.wait(lambda: store.add(f"{group.group_name}/joined", 0) == group.world_size - 1, "the workers")
            if group.exported_buckets:
                fill = partial(team.everywhere, self._outbox.fill_export, on_host)
                self._channels[link] = ExportedBucket(store, group, fill)
            else:
                self._channels[link] = open_collective(store, group, 0, team.current.device, deadline)
        link.held.callback(lambda: self._channels.pop(link).close())
        request.confirm()
        log.info(
            "the %s group is up, with %d worker(s) of %s; %d parameters are mapped, in %d bucket(s)",
            *(group.backend, len(link.workers), link.url, len(group.names), len(self._buckets)),
        )

    def send(self, links: list[ServerLink], checksums: Checksums) -> int:
        """Returns the bytes sent, once the servers have found the same checksums. They must be paused."""
        requests = {link: self._post(link, UPDATE_PATH, Update(link.attempt, checksums)) for link in links}

        def for_each(work: Callable[[_Request], None]) -> None:
            self._servers.in_turn(lambda link: work(requests[link]) if link in requests else None)

        for turn, bucket in enumerate(self._buckets if links else ()):
            buffer = team.everywhere(self._outbox.pack, bucket, turn)  # While the one before is on its way.
            for_each(lambda request: request.send(self._channels[request.link], buffer))  # noqa: B023
        for_each(_Request.confirm)
        team.everywhere(self._outbox.clear)
        return sum(each.size_bytes for each in self._buckets for link in links if link in self._servers.links)

    def _post(self, link: ServerLink, path: str, body: Claim) -> "_Request":
        reply = in_background(lambda: link.post(path, body, timeout=None))
        return _Request(link, reply, self._options.sync_timeout, self._servers.several)

    def _rendezvous(self) -> dist.TCPStore:
        if self._store is None:
            address, listener = _listener(self._options.server_hosts)
            port, timeout = listener.getsockname()[1], timedelta(seconds=self._options.sync_timeout)
            # Left to itself, the store would listen on every interface.
            self._store = dist.TCPStore(
                address,
                port,
                is_master=True,
                wait_for_workers=False,
                timeout=timeout,
                master_listen_fd=listener.detach(),
            )
        return self._store

    def _is_beside(self, link: ServerLink) -> bool:
        """True if the trainer and a worker share a GPU, where NCCL refuses two ranks."""
        device = team.current.device
        return self._options.colocate or (
            device.type == "cuda" and device_id(device) in [each.device for each in link.workers]
        )

    def _group_for(self, link: ServerLink, on_host: bool) -> OpenGroup:
        assert self._store
        device, options, tensors = team.current.device, self._options, self._outbox.tensors
        beside = self._is_beside(link)
        self._groups_opened += 1
        return OpenGroup(
            attempt=link.attempt,
            master_address=self._store.host,
            master_port=self._store.port,
            world_size=1 + len(link.workers),
            backend="ipc" if beside else "nccl" if device.type == "cuda" else "gloo",
            names=list(tensors),
            dtypes=[dtype_name(each.dtype) for each in tensors.values()],
            shapes=[tuple(each.shape) for each in tensors.values()],
            group_name=f"weights-{self._groups_opened}",
            bucket_bytes=options.bucket_bytes,
            # A sound server must outwait our giving up on another.
            timeout=min(options.sync_timeout * (3 if self._servers.several else 1), 86_400),
            nccl_version=nccl_version(device),
            exported_buckets=tuple(self._blocks_for(link, on_host)) if beside else (),
            nccl_cumem=nccl_cumem(device),
            warm_up=True,
        )

    def _blocks_for(self, link: ServerLink, on_host: bool) -> list[Block]:
        """For each worker, the block of a rank on its device."""
        exports, blocks = [], []
        for export in team.on_each(self._outbox.export, self._options.bucket_bytes, on_host):
            if isinstance(export, Unsupported):
                raise export
            exports.append(export)
        for number, worker in enumerate(link.workers, self._groups_opened - 1):
            near = [block for device, block in exports if device == worker.device] or [exports[0][1]]
            blocks.append(near[number % len(near)])
        return blocks


@dataclass
class _Request:
    """One that the server answers only once we have done our half. Its failure ends our waiting."""

    link: ServerLink
    reply: Future[None]
    seconds: float
    one_of_several: bool
    finish_last: Callable[[], None] = lambda: None

    def send(self, channel: Channel, buffer: Tensor) -> None:
        with self.explained() as deadline:
            self.finish_last()
            self.finish_last = channel.start(buffer, deadline)

    def confirm(self) -> None:
        with self.explained() as deadline:
            self.finish_last()
            deadline.wait(self.reply.done, "the server to confirm")
            self.reply.result()

    @contextmanager
    def explained(self) -> Iterator[Deadline]:
        """The server's error is the one shown."""
        reply = self.reply

        def check() -> None:
            if reply.done():
                reply.result()
            if self.one_of_several:  # So that the waits for several silent ones overlap.
                self.link.require_heard(self.seconds)

        try:
            yield Deadline(self.seconds, check)
        except (RuntimeError, TimeoutError) as error:
            wait([reply], EXPLANATION_SECONDS)
            if reply.done() and isinstance(reply.exception(), UserError | Refused):
                raise reply.exception() or error from None
            raise PeerFailure(
                f"The weights did not reach {self.link.peer} ({str(error).splitlines()[0]})",
                "see its log, and if it is only slow, raise --sync-timeout",
                code="transfer_failed",
            ) from None


def _listener(hosts: list[str]) -> tuple[str, socket.socket]:
    # Under torchrun, the variables belong to the trainer's own group.
    variables = {} if "TORCHELASTIC_RUN_ID" in os.environ else dict(os.environ)
    address = variables.get("MASTER_ADDR") or address_towards(min(hosts, key=is_loopback))
    port = variables.get("MASTER_PORT") or "0"
    if not (port.isdecimal() and int(port) <= 65535):
        raise UserError(f"MASTER_PORT is '{port}'", "give a port's number, or unset it", code="variable_invalid")
    return address, listen(address, int(port), "MASTER_PORT", host_flag="MASTER_ADDR")
