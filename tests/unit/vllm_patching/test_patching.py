"""What we ask of vLLM, and what we refuse for it."""

import asyncio
import os
import threading
from types import SimpleNamespace

import msgspec
import pytest
import torch

from grpo_trainer.bridge.common.checksums import checksums, mismatches
from grpo_trainer.bridge.server import worker
from grpo_trainer.bridge.server.updates import WeightUpdates
from grpo_trainer.config.roles import ServeConfig
from grpo_trainer.engines.embedded.server import load_engine
from grpo_trainer.engines.main import main as serve
from grpo_trainer.errors import Unsupported
from grpo_trainer.model.loading import distinct_tensors
from grpo_trainer.net.ports import free_ports
from grpo_trainer.wire.transfers import Sleep, StageAdapter, adapter_key
from grpo_trainer.wire.weights import Attach
from tests.support.errors import raising
from tests.support.models import random_model
from vllm_patching import launch
from vllm_patching.experts import expert_views


@pytest.fixture
def flags_on_a_gpu(model_folder):
    usual = {"model_name": model_folder("llama"), "dtype": "bfloat16"}
    return lambda **given: launch.server_flags(ServeConfig.from_flags(**usual | given), on_cpu=False)


def test_on_a_gpu_vllm_is_always_given_a_share(flags_on_a_gpu):
    assert "--gpu-memory-utilization=0.8" in flags_on_a_gpu()
    assert "--gpu-memory-utilization=0.3" in flags_on_a_gpu(gpu_memory_utilization=0.3)


def test_adapters_in_float32_on_a_gpu_are_refused_before_vllm_starts(flags_on_a_gpu):
    assert "--enable-lora" in flags_on_a_gpu(enable_lora=True)
    with raising("adapters_unsupported", Unsupported, naming="only in 16 bits"):
        flags_on_a_gpu(enable_lora=True, dtype="float32")


def test_a_cuda_build_that_sees_no_gpu_names_the_driver_and_has_dropped_expandable_segments(monkeypatch, model_folder):
    monkeypatch.setattr(launch, "installed_version", lambda: "0.35.0")
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with raising("no_gpu", naming=r"driver \(CUDA 13 needs 580"):
        serve(ServeConfig.from_flags(model_name=model_folder("llama"), engine="vllm", port=free_ports(1)[0]))
    assert "PYTORCH_CUDA_ALLOC_CONF" not in os.environ


@pytest.fixture
def engine(model_folder):
    return load_engine(ServeConfig.from_flags(model_name=model_folder("llama")))


def test_an_adapter_on_a_layer_that_the_engine_would_ignore_is_refused(engine):
    engine.info = msgspec.structs.replace(engine.info, unadaptable=("kv_b_proj",))
    updates, key = WeightUpdates(engine, None), adapter_key("model.layers.0.self_attn.kv_b_proj", "A")

    async def stage():
        await updates.attach(Attach("a"))
        await updates.adapter(StageAdapter("a", {key: (1, 1)}, {}))

    with raising("adapter_target_ignored", Unsupported, naming="without an adapter on kv_b_proj"):
        asyncio.run(stage())


def test_a_server_keeps_weights_that_no_update_could_replace(engine, monkeypatch):
    def shapes():
        raise Unsupported("The loader would drop an update.")

    monkeypatch.setattr(engine._held, "shapes", shapes)
    updates = WeightUpdates(engine, None)
    with pytest.raises(Unsupported, match="would drop an update"):
        asyncio.run(updates.sleep(Sleep(level=2)))
    assert asyncio.run(updates.info()).state == "serving"


def test_a_worker_is_free_while_an_adapters_checksums_are_computed(monkeypatch):
    tensors, released = {"a": torch.randn(4, 4)}, threading.Event()
    monkeypatch.setattr(worker, "checksums", lambda held: released.wait(10) and checksums(held))
    free = worker.Worker(SimpleNamespace(add_adapter=lambda *_: tensors))
    free.add_adapter(1, "folder")
    assert free.adapter_checksums() is None
    released.set()
    assert free._adapter_sums.result(60) == free.adapter_checksums() == checksums(tensors)


@pytest.mark.parametrize("workers", [1, 2])
def test_experts_are_checked_in_vllms_own_stacks_however_they_are_cut_and_shuffled(workers):
    sent = {name: each for name, each in distinct_tensors(random_model("qwen3_moe")).items() if ".experts." in name}
    shapes = {name: tuple(each.shape) for name, each in sent.items()}

    def vllm_name(name):
        return name.replace("gate_up_proj", "routed_experts.w13_weight").replace(
            "down_proj", "routed_experts.w2_weight"
        )

    held = [
        {vllm_name(name): each.chunk(workers, 1)[rank].mT.flip(1) for name, each in sent.items()}
        for rank in range(workers)
    ]

    def wrong():
        return mismatches(checksums(sent), [checksums(expert_views(each, shapes, workers)) for each in held])

    assert (len(sent), wrong()) == (4, [])
    held[-1]["model.layers.1.mlp.experts.routed_experts.w2_weight"][0, 0, 0] += 1e-3
    assert wrong() == ["model.layers.1.mlp.experts.down_proj (expert 0 of 4)"]
    swapped = held[-1][name := "model.layers.0.mlp.experts.routed_experts.w13_weight"][[0, 2, 1, 3]]
    held[-1][name] = swapped  # The stack's own sum is as it was.
    assert wrong()[:2] == [f"model.layers.0.mlp.experts.gate_up_proj (expert {number} of 4)" for number in (1, 2)]
    padded = {name: torch.nn.functional.pad(each, (0, 8)) for name, each in held[0].items()}
    assert expert_views(padded, shapes, workers) == {}
