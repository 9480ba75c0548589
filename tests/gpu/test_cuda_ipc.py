"""Single-copy over CUDA IPC. The vLLM cases need a CUDA build of it."""

import pytest
import torch

from tests.support.models import gap, load
from tests.support.roles import read_metrics
from tests.support.streams import PROMPT, assert_no_mixed_versions, update_under_load
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS, begin_write, bridge_to, nudge


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_trainer_maps_the_servers_memory_and_allocates_none(start, model_folder, engine, family):
    flags = {"model": model_folder(family), "engine": engine, "dtype": "bfloat16", "gpu_memory_utilization": 0.2}
    server = start("grpo-serve", **flags).ready()
    for _ in range(2):  # The second trainer opens the same handles again.
        with bridge_to(server) as bridge:
            allocations = [(each["address"], each["total_size"]) for each in torch.cuda.memory_snapshot()]
            for parameter in bridge.model.module.parameters():
                assert (parameter.device.type, parameter.dtype) == ("cuda", torch.bfloat16)
                assert not any(0 <= parameter.data_ptr() - address < size for address, size in allocations)

            begin_write(bridge)
            for parameter in bridge.model.module.parameters():
                nudge(parameter, 0.05)
            assert bridge.publish().sent_bytes == 0
            [(ids, logprobs)], _ = server.generate(PROMPT, max_tokens=32, ignore_eos=True)
            assert (
                gap(bridge.model.module, PROMPT, ids, logprobs) < 0.3 < gap(load(server.model), PROMPT, ids, logprobs)
            )


def test_no_forward_pass_sees_two_versions(start, model_folder, engine):
    flags = {"model": model_folder("qwen2"), "engine": engine, "dtype": "float32", "gpu_memory_utilization": 0.2}
    server = start("grpo-serve", **flags).ready()
    with bridge_to(server) as bridge:
        assert_no_mixed_versions(
            *update_under_load(server, bridge), tolerance=1e-4 if engine == "transformers" else 1e-2
        )


def test_a_whole_run_shares_one_gpu_and_is_resumed(start, model_folder, engine, tmp_path):
    """With no flag about memory, so the plan divides the GPU."""
    flags = {"model": model_folder("qwen2"), "engine": engine, "max_staleness": 0} | SAMPLING | SMALL_STEPS
    start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", training_steps=3, **flags).succeeds()
    start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", training_steps=5, resume=True, **flags).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert [each["step"] for each in steps] == [1, 2, 3, 4, 5]
    assert {each["sync/bytes"] for each in steps} == {0}
    assert max(each["policy/logprob_gap_mean"] for each in steps) < 0.1
    assert not torch.equal(*(load(tmp_path / f"run/step_{step}").lm_head.weight for step in (3, 5)))


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("bridge", [{}, {"use_shared_memory": True}], ids=["default", "broadcast"])
def test_a_run_trains_under_an_allocator_whose_memory_cuda_ipc_cannot_export(
    start, model_folder, engine, tmp_path, bridge
):
    """torch's own message about running out of memory advises this setting."""
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    flags = {"model": model_folder("qwen2"), "engine": engine, "max_staleness": 0} | SAMPLING | SMALL_STEPS | bridge
    start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", training_steps=3, env=allocator, **flags).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert steps[-1]["weight_version"] == 3
    assert max(each["policy/logprob_gap_mean"] for each in steps) < 0.1
