"""Which base and which layers an adapter gets when the flags leave that open, and the dtype that it trains in."""

import copy

import pytest
import torch

from grpo_trainer.errors import UserError
from grpo_trainer.model.lora import adapter_config
from grpo_trainer.runs.checkpoints import Checkpoint, Progress
from grpo_trainer.trainer import checkpoint
from grpo_trainer.trainer.checkpoint import restore, save_checkpoint
from tests.support.learning import config_of, distance, learn, learner_of, step_groups
from tests.support.models import gap, load, random_model
from tests.support.streams import PROMPT
from tests.support.training import bridge_to, update

LORA = {"weight_bridge_mode": "lora_only"}


def assert_serves_the_adapter(server, bridge):
    update(bridge)
    [(ids, logprobs)], _ = server.generate(PROMPT)
    assert gap(bridge.model.module, PROMPT, ids, logprobs) < 1e-4 < gap(load(server.model), PROMPT, ids, logprobs)


def test_the_base_is_shared_by_default(server):
    with bridge_to(server, "lora-auto") as bridge:
        assert_serves_the_adapter(server, bridge)
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:grpo-weights-" in line]
        for frozen in (each for each in bridge.model.module.parameters() if not each.requires_grad):
            assert any(int(low, 16) <= frozen.data_ptr() < int(high, 16) for low, high in spans)


def test_a_base_that_cannot_be_shared_is_loaded_again_with_a_warning(embedded_server, monkeypatch):
    def unreachable(_):
        raise UserError("The trainer and the server cannot reach each other's memory; run them as the same user.")

    warnings = []
    monkeypatch.setattr("grpo_trainer.bridge.trainer.single_copy.open_block", unreachable)
    monkeypatch.setattr(
        "grpo_trainer.bridge.trainer.factory.log.warning", lambda form, *values: warnings.append(form % values)
    )
    with bridge_to(embedded_server, "lora-auto") as bridge:
        assert_serves_the_adapter(embedded_server, bridge)
    assert len(warnings) == 1 and "loads a base of its own" in warnings[0] and "cannot reach" in warnings[0]
    with pytest.raises(UserError, match="cannot reach"), bridge_to(embedded_server, "lora-single-copy"):
        pass


@pytest.mark.slow
def test_at_tensor_parallel_2_a_rank_shares_each_workers_part(start, model_folder):
    flags = {"model": model_folder("qwen2"), "engine": "vllm", "tensor_parallel_size": 2, "enable_lora": True}
    with bridge_to(start("grpo-serve", **flags).ready(), "lora-auto") as bridge:
        assert (bridge.model.ranks.size, bridge._sender) == (2, None)


def test_layers_on_which_the_server_ignores_an_adapter_are_left_out_or_refused():
    model = random_model("llama")
    kinds = {
        each.rpartition(".")[2] for each in adapter_config(config_of(**LORA).lora, model, {"v_proj"}).target_modules
    }
    assert kinds == {"q_proj", "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    with pytest.raises(UserError, match="would ignore an adapter on v_proj"):
        adapter_config(config_of(**LORA, lora_target_modules=("q_proj,v_proj",)).lora, model, {"v_proj"})


def adapter_of(learner):
    """In float32: the masters, where there are any."""
    states = dict(learner.optimizer.state())
    return torch.cat([each.get("master", learner.optimizer.parameter(name)).flatten() for name, each in states.items()])


def lora_learner(base, **flags):
    torch.manual_seed(0)
    return learner_of(base, **LORA | flags)


def test_on_a_16_bit_base_the_adapter_computes_in_16_bits_and_learns_as_in_32():
    narrow = random_model("llama").bfloat16()
    groups = step_groups(exact := copy.deepcopy(narrow).float(), noise=0)
    learners = [lora_learner(each, lr=1e-6) for each in (narrow, exact)]
    assert {each.dtype for each in learners[0].model.module.parameters()} == {torch.bfloat16}
    origins = list(map(adapter_of, learners))
    for step in range(1, 6):
        for learner in learners:
            learn(learner, step, groups)
    assert distance(*(adapter_of(each) - origin for each, origin in zip(learners, origins, strict=True))) < 0.25


def test_a_float32_adapter_resumes_on_a_16_bit_base_with_all_of_its_bits(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FILE_BYTES", 50_000)  # The state is read in several portions.
    saved, resumed = (lora_learner(load(model_folder("qwen2")).to(each)) for each in (torch.float32, torch.bfloat16))
    learn(saved, 1, step_groups(saved.model.module))
    progress = Progress.at_start(config_of(model_name=model_folder("qwen2"), **LORA))
    save_checkpoint(saved, progress, tmp_path / "adapter_step_1")
    restore(resumed, Checkpoint(tmp_path / "adapter_step_1", progress))
    assert torch.equal(adapter_of(resumed), adapter_of(saved))
    for (_, before), (_, after) in zip(saved.optimizer.state(), resumed.optimizer.state(), strict=True):
        assert all(torch.equal(after[key], value) for key, value in before.items())
