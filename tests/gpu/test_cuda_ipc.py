"""Single-copy over CUDA IPC. The vLLM cases need a CUDA build of it."""

import pytest
import torch

from grpo_trainer.errors import Refused
from tests.support.models import gap, load
from tests.support.roles import read_metrics
from tests.support.streams import PROMPT, assert_no_mixed_versions, update_under_load
from tests.support.training import ENVIRONMENTS, SMALL_STEPS, bridge_to, nudge


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_trainer_maps_the_servers_memory_and_allocates_none(start, model_folder, engine, family):
    flags = {"model": model_folder(family), "engine": engine, "gpu_memory_utilization": 0.2}
    server = start("grpo-serve", **flags).ready()
    for _ in range(2):  # The second trainer opens the same handles again.
        with bridge_to(server) as bridge:
            allocations = [(each["address"], each["total_size"]) for each in torch.cuda.memory_snapshot()]
            for parameter in bridge.model.parameters():
                assert (parameter.device.type, parameter.dtype) == ("cuda", torch.bfloat16)
                assert not any(0 <= parameter.data_ptr() - address < size for address, size in allocations)

            bridge.before_write()
            for parameter in bridge.model.parameters():
                nudge(parameter, 0.05)
            assert bridge.publish().sent_bytes == 0
            [(ids, logprobs)], _ = server.generate(PROMPT, max_tokens=32, ignore_eos=True)
            assert gap(bridge.model, PROMPT, ids, logprobs) < 0.3 < gap(load(server.model), PROMPT, ids, logprobs)


def test_no_forward_pass_sees_two_versions(start, model_folder, engine):
    flags = {"model": model_folder("qwen2"), "engine": engine, "dtype": "float32", "gpu_memory_utilization": 0.2}
    server = start("grpo-serve", **flags).ready()
    with bridge_to(server) as bridge:
        assert_no_mixed_versions(
            *update_under_load(server, bridge), tolerance=1e-4 if engine == "transformers" else 1e-2
        )


def test_an_allocator_that_cannot_export_is_named(start, model_folder):
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    server = start("grpo-serve", model=model_folder("llama"), engine="transformers", env=allocator).ready()
    with pytest.raises(Refused, match="PYTORCH_CUDA_ALLOC_CONF"), bridge_to(server):
        pass


def test_a_whole_run_shares_one_gpu(start, model_folder, engine, tmp_path):
    flags = {"model": model_folder("qwen2"), "engine": engine, "group_size": 4, "max_new_tokens": 8, "max_staleness": 0}
    start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", training_steps=5, **flags | SMALL_STEPS).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert max(each["policy/logprob_gap_mean"] for each in steps) < 0.1
    assert not torch.equal(
        load(tmp_path / "run/step_5").lm_head.weight, load(flags["model"]).lm_head.weight.bfloat16().float()
    )
