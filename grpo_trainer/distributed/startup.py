"""Brings the ranks together: those that torchrun has started, or else children of the leader's."""

import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from grpo_trainer.base.gpus import torchrun_size
from grpo_trainer.base.logs import log_to_stderr
from grpo_trainer.base.processes import Child, Parent, print_error, stop
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.distributed.out_of_memory import explaining_out_of_memory
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import PeerFailure, UserError
from grpo_trainer.net.ports import LOOPBACK, address_towards, is_loopback, listen
from grpo_trainer.runs.roles import failure

log = logging.getLogger(__name__)

IDLE_TIMEOUT = timedelta(days=20)
"""A follower waits for as long as its leader lives."""
NCCL_TIMEOUT_SECONDS = 600.0
"""Every long wait is on gloo, so a rank that NCCL has waited this long for is dead."""
LAST_WORDS_SECONDS = 15.0
EXIT_SECONDS = 10.0
"""A follower's sockets close before it ends, and torch may take seconds to shut down."""
_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_M_MMAP_THRESHOLD = -3


@contextmanager
def start_ranks(ranks: Ranks, devices: list[torch.device], config: TrainConfig) -> Iterator[None]:
    """Give a lone leader followers, so that each device has a rank.

    Under torchrun, a GPU without a number is the rank's own.
    """
    with ExitStack() as stack:
        if len(devices) > 1:
            if _INTERFACE_VARIABLE not in os.environ:
                stack.callback(os.environ.pop, _INTERFACE_VARIABLE, None)
            if torchrun_size() > 1:
                _join(ranks)
            else:
                if devices[0].type == "cuda" and all(map(is_loopback, config.server_hosts)):
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
                _start_followers(ranks, len(devices), config.records.save_path / "logs", stack)
            stack.callback(_part, ranks)
            log.info("the model is sharded over %d ranks", len(devices))
        ranks.run(_settle, ranks, devices, config.stall_timeout, config.optimization.offload_optimizer)
        yield


def follow(store: dist.Store | None = None, rank: int = 0, size: int = 0) -> None:
    """All that a rank above 0 does. A signal is the leader's to act on, as it needs the others to save."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _join(ranks := Ranks(), store, rank, size)
    with explaining_out_of_memory(None):
        ranks.follow()
    dist.destroy_process_group()


def _join(ranks: Ranks, store: dist.Store | None = None, rank: int = 0, size: int = 0) -> None:
    if store is None:
        _choose_interface(os.environ["MASTER_ADDR"])
        dist.init_process_group("gloo", timeout=IDLE_TIMEOUT)
    else:
        _choose_interface(LOOPBACK)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=IDLE_TIMEOUT)
    ranks.rank, ranks.size = dist.get_rank(), dist.get_world_size()


def _part(ranks: Ranks) -> None:
    ranks.dismiss()
    if not ranks.broken:
        dist.destroy_process_group()


def _choose_interface(leader: str) -> None:
    """gloo would take the host's name, which may mean loopback on a cluster, and the network on a lone machine."""
    own = address_towards(leader)
    if is_loopback(own) and os.environ.get("LOCAL_WORLD_SIZE") not in (None, os.environ.get("WORLD_SIZE")):
        # Debian gives a machine's own name an address on loopback, where the other nodes cannot follow.
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        if not (routes or _INTERFACE_VARIABLE in os.environ):
            raise UserError(
                "This node has no network to reach the others by",
                f"check it, or set {_INTERFACE_VARIABLE}",
                code="no_route",
            )
        if routes:  # The default route has the widest mask.
            os.environ.setdefault(_INTERFACE_VARIABLE, min(routes, key=lambda each: int(each[7], 16))[0])
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ.setdefault(_INTERFACE_VARIABLE, name)


def _settle(ranks: Ranks, devices: list[torch.device], timeout_seconds: float, offloads: bool) -> None:
    device = devices[ranks.rank]
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    ranks.device = device
    if device.type == "cuda":
        torch.cuda.set_device(device)
        timeout_seconds = min(timeout_seconds, NCCL_TIMEOUT_SECONDS)
        if offloads and torchrun_size() > 1 and torch.get_num_threads() == 1:  # torchrun's default starves AdamW.
            torch.set_num_threads(max(len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_WORLD_SIZE"]), 1))
    if ranks.size > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        group = dist.new_group(backend=backend, timeout=timedelta(seconds=timeout_seconds))
        ranks.mesh = DeviceMesh.from_group(group, device.type)
        if device.type == "cpu" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
            _return_freed_blocks()


def _return_freed_blocks() -> None:
    """In glibc's heap, each gathered layer leaves a hole, and the holes cost more than sharding saves."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)


def _start_followers(ranks: Ranks, size: int, logs: Path, stack: ExitStack) -> None:
    """torchrun's store would listen on every interface, and its agent would hide our exit code."""
    listener = listen(LOOPBACK, 0)
    port, threads = listener.getsockname()[1], max(torch.get_num_threads() // size, 1)
    store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    logs.mkdir(parents=True, exist_ok=True)
    followers: dict[str, Child] = {}
    stack.callback(lambda: stop(followers.values(), grace_seconds=0 if ranks.broken else 5))
    for rank in range(1, size):
        variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
        command = [sys.executable, "-P", "-u", "-m", __name__, *map(str, (rank, size, port))]
        followers[f"train-rank-{rank}"] = Child(command, logs / f"train-rank-{rank}.log", variables, ours=True)

    def explain() -> UserError | None:
        deadline = time.monotonic() + EXIT_SECONDS
        while time.monotonic() < deadline:
            for role, child in followers.items():
                if code := child.exit_code():
                    return failure(role, code, child)
            time.sleep(0.05)
        return None

    ranks.explain = explain
    stack.callback((leaving := threading.Event()).set)
    threading.Thread(target=_watch, args=(ranks, followers, leaving), daemon=True).start()
    _join(ranks, store, 0, size)


def _watch(ranks: Ranks, followers: dict[str, Child], leaving: threading.Event) -> None:
    """NCCL does not notice that a peer has died, and nothing can interrupt the leader inside it."""
    while not leaving.wait(1):
        if any(child.exit_code() for child in followers.values()) and not leaving.wait(LAST_WORDS_SECONDS):
            error = ranks.explain()
            print(f"grpo-train: error: {error}", file=sys.stderr, flush=True)
            os._exit((error or PeerFailure).EXIT_CODE)


def _follow_as_child() -> None:
    parent = Parent.taken_from(sys.argv)
    assert parent
    parent.follow()
    log_to_stderr("grpo-train")
    rank, size, port = map(int, sys.argv[1:])
    try:
        follow(dist.TCPStore(LOOPBACK, port), rank, size)
    except UserError as error:
        print_error("grpo-train", error, parent)
        sys.exit(error.EXIT_CODE)


if __name__ == "__main__":
    _follow_as_child()
