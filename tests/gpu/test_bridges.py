"""Every bridge on CUDA. With one GPU a broadcast passes through an exported bucket; NCCL needs two."""

import pytest
import torch

from tests.support.roles import read_metrics
from tests.support.streams import assert_no_mixed_versions, update_under_load
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS, bridge_to


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_doctor_passes_every_bridge(start, engine, dtype):
    doctor = start("grpo-doctor", engine=engine, dtype=dtype)
    doctor.succeeds(seconds=1200)
    assert doctor.output.count(": passed") == 6, doctor.output


@pytest.mark.parametrize("kind", ["broadcast", "colocated"])
def test_no_forward_pass_sees_two_versions(start, model_folder, engine, kind):
    flags = {"dtype": "float32", "gpu_memory_utilization": 0.2, "enable_sleep_mode": True}
    server = start("grpo-serve", model=model_folder("qwen2"), engine=engine, **flags).ready()
    with bridge_to(server, kind) as bridge:
        assert_no_mixed_versions(*update_under_load(server, bridge), tolerance=1e-4 if engine != "vllm" else 1e-2)
    backend = "nccl" if kind == "broadcast" and torch.cuda.device_count() > 1 else "ipc"
    assert f"the {backend} group is up" in server.output


@pytest.mark.parametrize(
    "bridge", [{"use_shared_memory": True, "trainer_procs": 2}, {"colocate": True, "num_servers": 2}]
)
def test_several_gpus_agree_at_every_step(start, model_folder, engine, tmp_path, bridge):
    if torch.cuda.device_count() < 2 + ("trainer_procs" in bridge):
        pytest.skip("needs more GPUs")
    flags = {
        "model": model_folder("qwen2"),
        "engine": engine,
        "dtype": "float32",
        "max_staleness": 0,
        "training_steps": 3,
    }
    start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", **flags | bridge | SAMPLING | SMALL_STEPS).succeeds(seconds=900)
    assert max(each["policy/logprob_gap_max"] for each in read_metrics(tmp_path / "run")[0]) < 2e-2
