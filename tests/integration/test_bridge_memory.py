"""What a bridge does about a GPU's memory and CUDA IPC, as far as a CPU can show it. tests/gpu has the rest."""

import logging
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from grpo_trainer.base.gpus import drop_unshareable_settings, unshareable_settings
from grpo_trainer.bridge.common import shared_memory as memory
from grpo_trainer.bridge.common.checksums import checksums
from grpo_trainer.bridge.common.transport import Deadline, open_collective
from grpo_trainer.bridge.server import receiver
from grpo_trainer.bridge.trainer import broadcast as outbox
from grpo_trainer.bridge.trainer import single_copy as manifest
from grpo_trainer.errors import Unsupported
from grpo_trainer.net.ports import LOOPBACK, listen
from grpo_trainer.wire.transfers import OpenGroup
from grpo_trainer.wire.weights import CudaAllocation
from tests.support.errors import raising
from tests.support.models import gap
from tests.support.streams import PROMPT
from tests.support.training import bridge_to, update

ALLOCATION = CudaAllocation("0", b"", 64, 0, b"", 0, None, False)


def as_under_wsl(*_):
    raise RuntimeError("CUDA error: invalid resource handle\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")


def export_without_cuda_ipc(_):
    storage = SimpleNamespace(data_ptr=lambda: 1, _share_cuda_=as_under_wsl)
    return memory.share([SimpleNamespace(is_cuda=True, untyped_storage=lambda: storage)])


def open_without_cuda_ipc(_):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(torch.cuda, "device_count", lambda: 1)
        patches.setattr(torch.cuda, "init", lambda: None)
        patches.setattr(memory, "gpu_uuid", str)
        patches.setattr(torch.UntypedStorage, "_new_shared_cuda", as_under_wsl)
        return memory.open_block(ALLOCATION)


def assert_served(server, bridge):
    [(ids, logprobs)], _ = server.generate(PROMPT)
    assert gap(bridge.model.module, PROMPT, ids, logprobs) < 1e-4


@pytest.mark.parametrize("use", [export_without_cuda_ipc, open_without_cuda_ipc])
def test_a_failure_of_cuda_ipc_is_a_refusal(use):
    with raising("cuda_ipc_unavailable", Unsupported, naming=r"\(CUDA error: invalid resource handle\)"):
        use(None)


@pytest.mark.parametrize(
    ("kind", "remedy"), [("single-copy", "--use-shared-memory"), ("lora-single-copy", "--no-single-copy")]
)
def test_without_cuda_ipc_the_refusal_names_the_nearest_bridge(embedded_server, monkeypatch, kind, remedy):
    monkeypatch.setattr(manifest, "open_block", open_without_cuda_ipc)
    with raising("cuda_ipc_unavailable", Unsupported, naming=remedy), bridge_to(embedded_server, kind):
        pass


def test_without_cuda_ipc_shared_vllm_falls_back_to_broadcast(embedded_server, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(manifest, "open_block", open_without_cuda_ipc)
    with bridge_to(embedded_server, "auto") as bridge:
        assert update(bridge).sent_bytes > 0
        assert_served(embedded_server, bridge)
    assert "single-copy was refused: CUDA IPC does not work here" in caplog.text


@pytest.mark.parametrize(
    ("first_export", "cause"),
    [(export_without_cuda_ipc, "CUDA IPC does not work here"), (lambda _: {1: ALLOCATION}, "do not both see")],
    ids=["the trainer cannot export", "the server cannot open"],
)
def test_without_cuda_ipc_a_bucket_passes_through_the_host(embedded_server, monkeypatch, caplog, first_export, cause):
    exports = [first_export, outbox.share]
    monkeypatch.setattr(outbox, "share", lambda tensors: exports.pop(0)(tensors))
    with bridge_to(embedded_server, "colocated") as bridge:
        update(bridge)
        assert_served(embedded_server, bridge)
    assert "pass through the host's memory" in caplog.text and cause in caplog.text


def test_a_server_drops_the_allocator_settings_that_forbid_sharing_and_keeps_the_rest(monkeypatch):
    kept = "roundup_power2_divisions:[32:256,64:128]"
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"{kept}, expandable_segments: True")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync")
    assert len(unshareable_settings()) == 2
    drop_unshareable_settings()
    assert (os.environ["PYTORCH_CUDA_ALLOC_CONF"], os.environ.get("PYTORCH_ALLOC_CONF")) == (kept, None)


def test_a_receiver_keeps_one_stream_hides_the_engines_nccl_settings_and_gives_memory_back(monkeypatch):
    events, held = [], {"weight": torch.zeros(8)}

    def note(event):
        return lambda *_: events.append((event, threading.current_thread().name.partition("_")[0]))

    @contextmanager
    def environment():
        note("unpinned")()
        yield
        note("pinned")()

    def load(tensors):
        for name, tensor in tensors:
            held[name].copy_(tensor)
        note("loaded")()

    monkeypatch.setattr(receiver, "use_own_stream", note("stream"))
    monkeypatch.setattr(receiver, "release_cached_gpu_memory", note("released"))
    cpu, deadline, listener = torch.device("cpu"), Deadline(60, lambda: None), listen(LOOPBACK, 0)
    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    group = OpenGroup("a", LOOPBACK, port, 2, "gloo", ["weight"], ["float32"], [(8,)], warm_up=True)

    worker = receiver.Receiver(SimpleNamespace(device=cpu, rank=0, views=lambda: held, load=load))
    joined = worker.join(group, environment)
    channel = open_collective(store, group, 0, cpu, deadline)
    joined.result(60)
    for _ in range(3):
        sent, received = torch.randn(8), worker.receive()
        channel.start(sent.view(torch.uint8), deadline)()
        assert received.result(60) == checksums({"weight": sent})
    worker.leave().result(60)
    channel.close()
    assert events == [
        (each, "weight-updater") for each in ("stream", "unpinned", "pinned", *["loaded", "released"] * 3)
    ]
