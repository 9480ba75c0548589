"""Which layers get an adapter, and the adapter's precision."""

import copy

import torch

from grpo_trainer.model.lora import adapter_config
from grpo_trainer.runs.checkpoints import Checkpoint, Progress
from grpo_trainer.trainer import checkpoint
from grpo_trainer.trainer.checkpoint import restore, save_checkpoint
from tests.support.errors import raising
from tests.support.learning import config_of, distance, learn, learner_of, step_groups
from tests.support.models import load, random_model

LORA = {"weight_bridge_mode": "lora_only"}


def test_layers_on_which_the_server_ignores_an_adapter_are_left_out_or_refused():
    model = random_model("llama")
    kinds = {
        each.rpartition(".")[2] for each in adapter_config(config_of(**LORA).lora, model, {"v_proj"}).target_modules
    }
    assert kinds == {"q_proj", "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    with raising("adapter_target_ignored", naming="would ignore an adapter on v_proj"):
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
