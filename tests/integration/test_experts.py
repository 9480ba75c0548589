"""Broadcasts to a mixture of experts on vLLM, which holds its experts in stacks of its own."""

import pytest

from grpo_trainer.errors import Refused
from tests.support.errors import raising
from tests.support.models import gap, load, save_random_model
from tests.support.roles import fault_switch
from tests.support.streams import PROMPT
from tests.support.training import bridge_to, update


@pytest.mark.slow
def test_an_update_that_does_not_reach_vllms_experts_fails_by_their_name(start, model_folder, tmp_path):
    switch = fault_switch(tmp_path / "fault")
    server = start("grpo-serve", model=model_folder("qwen3_moe"), engine="vllm", env=switch).ready()
    with bridge_to(server, "broadcast") as bridge:
        assert update(bridge).probe_gap < 1e-3
        (tmp_path / "fault").write_text("change experts")
        with raising("checksum_differs", Refused, naming=r"checksum of model\.layers\.0\.mlp\.experts\.gate_up_proj"):
            update(bridge)


@pytest.mark.slow
def test_a_broadcast_to_gpt_oss_is_refused_and_leaves_vllm_serving(start, tmp_path):
    sizes = {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
    folder = save_random_model(tmp_path / "model", "gpt_oss", **sizes)
    server = start("grpo-serve", model=folder, engine="vllm", dtype="bfloat16").ready()
    with raising("model_unsupported", Refused), bridge_to(server, "broadcast"):
        pass
    assert server.get("/v1/weights")["state"] == "serving"
    [(ids, logprobs)], _ = server.generate(PROMPT, max_tokens=2)
    assert gap(load(folder), PROMPT, ids, logprobs) < 0.25
