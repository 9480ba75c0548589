"""What an update costs on an idle server: each pause beside a restart, a broadcast beside raw gloo, and sparse sync."""

import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
import torch.distributed as dist
import tyro
from measuring import SMOL, random_groups
from stepping import learn

from grpo_trainer.bridge.trainer.bridge import Bridge, SyncReport
from grpo_trainer.bridge.trainer.factory import open_bridge
from grpo_trainer.config.derived import server_for
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.net.ports import free_ports
from grpo_trainer.runs.roles import serving
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.stats import PassStats

REPEATS = 7
Part = Literal["pauses", "broadcast", "sparse"]


@contextmanager
def server_of(config: TrainConfig) -> Iterator[None]:
    with serving(server_for(config, config.vllm_port), config.records.save_path):
        yield


def steps(bridge: Bridge, config: TrainConfig, count: int) -> list[tuple[SyncReport, PassStats]]:
    learner, found = Learner.create(bridge.model, config), []
    for step in range(1, count + 1):
        stats = learn(learner, config, step, random_groups(1, step, 8, 4), bridge)
        found.append((bridge.take_report(), stats))
    return found


def pauses(usual: TrainConfig) -> None:
    found = {}
    for name, mode in (("restart", "none"), ("single-copy", "shared_vllm"), ("LoRA", "lora_only")):
        config = usual.with_flags(weight_bridge_mode=mode, single_copy=mode != "none")
        with nullcontext() if mode == "none" else server_of(config), open_bridge(config) as bridge:
            done = steps(bridge, config, 1 if mode == "none" else REPEATS)
        written = [each.optimizer_seconds * (name == "single-copy") for _, each in done]
        found[name] = median(sync.pause_seconds - write for (sync, _), write in zip(done, written, strict=True))
        beyond = f" beyond an optimizer step of {median(written) * 1000:.0f} ms" * any(written)
        share = found["restart"] / found[name]
        print(f"{name}: a pause of {found[name] * 1000:.1f} ms{beyond}, 1/{share:.0f} of a restart")
        print(f"  the whole sync, proofs included: {median(sync.sync_seconds for sync, _ in done):.3f} s")


def raw_gloo(rank: int, path: str, size_bytes: int, seconds: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
    memory = torch.ones(size_bytes, dtype=torch.uint8)
    for _ in range(REPEATS):
        dist.barrier()
        began = time.monotonic()
        dist.broadcast(memory, src=0)
        dist.barrier()
        seconds.put(time.monotonic() - began)
    dist.destroy_process_group()


def broadcast(usual: TrainConfig) -> None:
    config = usual.with_flags(weight_bridge_mode="shared_vllm", use_shared_memory=True)
    with server_of(config), open_bridge(config) as bridge:
        syncs = []
        for _ in range(REPEATS):
            with bridge.updating():
                pass
            syncs.append(bridge.take_report())
    seconds, size = multiprocessing.get_context("spawn").SimpleQueue(), syncs[0].sent_bytes
    torch.multiprocessing.spawn(raw_gloo, (str(usual.records.save_path / "store"), size, seconds), nprocs=2)
    raw = median(seconds.get() for _ in range(2 * REPEATS))
    pause, sync = median(each.pause_seconds for each in syncs), median(each.sync_seconds for each in syncs)
    print(
        f"broadcast of {size / 1e6:.0f} MB: raw gloo {raw:.3f} s; the pause {pause:.3f} s, {pause / raw:.2f}x; ", end=""
    )
    print(f"with the trainer's checksums and the probe {sync:.3f} s, {sync / raw:.2f}x")


def sparse(usual: TrainConfig) -> None:
    config = usual.with_flags(weight_bridge_mode="shared_vllm", sparse_sync=True, dtype="bfloat16")
    with server_of(config), open_bridge(config) as bridge:
        size = sum(each.nbytes for each in bridge.model.module.parameters())
        shares = [sync.sent_bytes / size for sync, _ in steps(bridge, config, REPEATS)]
    print(
        f"sparse sync in bfloat16 at lr {config.optimization.lr:g}, as a share of {size / 1e6:.0f} MB:",
        *(f"{each:.4f}" for each in shares),
    )


def main(
    model: str = SMOL,
    engine: Literal["vllm", "transformers"] = "vllm",
    parts: tuple[Part, ...] = ("pauses", "broadcast", "sparse"),
) -> None:
    with TemporaryDirectory() as folder:
        usual = TrainConfig.from_flags(
            model_name=model, engine=engine, vllm_port=free_ports(1)[0], save_path=Path(folder), lr=1e-6
        )
        for part in parts:
            {"pauses": pauses, "broadcast": broadcast, "sparse": sparse}[part](usual)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
