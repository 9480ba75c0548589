"""Every bridge on CUDA. With one GPU a broadcast passes through an exported bucket; NCCL needs two."""

import pytest
import torch

from grpo_trainer.doctor.main import BRIDGES
from tests.e2e.test_doctor import verdicts
from tests.gpu.memory import server_bytes
from tests.support.models import save_random_model
from tests.support.roles import read_metrics
from tests.support.streams import assert_no_mixed_versions, update_under_load
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS, bridge_to, update


@pytest.mark.parametrize("kind", ["broadcast", "colocated"])
def test_the_servers_memory_is_flat_over_ten_syncs(start, device, engine, tmp_path, kind, report):
    """The embedding is the largest tensor, so a receive buffer that stayed behind would be of its size."""
    vocab_size, flags = 2**17, {"dtype": "float32", "gpu_memory_utilization": 0.2, "enable_sleep_mode": True}
    model = save_random_model(tmp_path / "model", "llama", vocab_size=vocab_size)
    server, held = start("grpo-serve", model=model, engine=engine, **flags).ready(), []
    with bridge_to(server, kind) as bridge:
        embedding_bytes = bridge.model.module.get_input_embeddings().weight.nbytes
        for _ in range(12):
            update(bridge)
            held.append(server_bytes(device, server))
    held = held[2:]  # The first syncs load kernels, and make what is meant to stay.
    report(f"the server grew by {(held[-1] - held[0]) / 1e6:.0f} MB over ten syncs")
    # The least of three at each end, as memory that is freed soon after a sync is no growth.
    assert min(held[-3:]) - min(held[:3]) < embedding_bytes, held


@pytest.mark.parametrize("kind", ["broadcast", "colocated"])
def test_no_forward_pass_sees_two_versions(start, model_folder, device, engine, kind):
    flags = {"dtype": "float32", "gpu_memory_utilization": 0.2, "enable_sleep_mode": True}
    server = start("grpo-serve", model=model_folder("qwen2"), engine=engine, **flags).ready()
    with bridge_to(server, kind) as bridge:
        assert_no_mixed_versions(*update_under_load(server, bridge), tolerance=1e-4 if engine != "vllm" else 1e-2)
    backend = "nccl" if kind == "broadcast" and torch.cuda.device_count() > 1 else "ipc"
    assert device.type == "cpu" or f"the {backend} group is up" in server.output


@pytest.mark.parametrize(
    "bridge", [{"use_shared_memory": True, "trainer_procs": 2}, {"colocate": True, "num_servers": 2}]
)
def test_several_gpus_agree_at_every_step(start, model_folder, engine, tmp_path, bridge):
    if torch.cuda.device_count() < (needed := 2 + ("trainer_procs" in bridge)):
        pytest.skip(f"needs {needed} GPUs")
    flags = {
        "model": model_folder("qwen2"),
        "engine": engine,
        "dtype": "float32",
        "max_staleness": 0,
        "training_steps": 3,
    }
    start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", **flags | bridge | SAMPLING | SMALL_STEPS).succeeds(seconds=900)
    assert max(each["policy/logprob_gap_max"] for each in read_metrics(tmp_path / "run")[0]) < 2e-2


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_doctor_passes_every_bridge(start, engine, dtype):
    doctor = start("grpo-doctor", engine=engine, dtype=dtype)
    doctor.succeeds(seconds=1200)
    expected = dict.fromkeys(BRIDGES, "passed")
    if (engine, dtype) == ("vllm", "float32"):  # Its LoRA kernels take only 16 bits.
        expected |= {"lora": "cannot run", "lora-single-copy": "cannot run"}
    assert {name: rest.partition(";")[0] for name, rest in verdicts(doctor.output).items()} == expected
