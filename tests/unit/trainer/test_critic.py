"""A learner with a critic: its gradients against PPO by hand, its warm-up, and its checkpoints."""

import copy
import random

import pytest
import torch
from safetensors.torch import load_file

from grpo_trainer.runs.checkpoints import Damaged, read_checkpoint
from grpo_trainer.runs.progress import progress_line
from grpo_trainer.trainer.checkpoint import restore
from grpo_trainer.trainer.critic import DAMPING
from grpo_trainer.wire.atropos import PostedGroup
from tests.support.checkpoints import flip_bit
from tests.support.errors import raising
from tests.support.learning import config_of, distance, learn, learner_of, weights
from tests.support.models import load, random_model
from tests.support.ppo import FLAGS, assert_as_by_hand, head_of, our_gradients, ppo_groups, random_head
from tests.support.ranks import fill_adapter, take_no_shortcuts
from tests.unit.trainer.test_checkpoint import save


def lone_groups(step, reward=None):
    """The prompt alone decides the reward, so a critic can know it before the first token."""
    draw, groups = random.Random(step).choices, []
    for prompt in (1, 2) * 3:
        answer = draw(range(7, 10), k=3)
        score = float(prompt == 1) if reward is None else reward
        groups.append(PostedGroup([[prompt] * 4 + answer], [[-100] * 4 + answer], [score]))
    return groups


@pytest.mark.parametrize(
    ("family", "max_tokens", "shortcuts"),
    [("llama", 1, True), ("llama", 10_000, True), ("gemma2", 90, True), ("qwen2", 10_000, False)],
)
def test_both_gradients_are_those_by_hand_however_the_step_is_cut(family, max_tokens, shortcuts):
    model = random_model(family)
    learner = learner_of(copy.deepcopy(model), micro_batch_tokens=max_tokens, **FLAGS)
    assert learner._policy.packs and learner._policy.chunks
    if not shortcuts:
        take_no_shortcuts(learner)
    stats = assert_as_by_hand(learner, model, ppo_groups(model))
    assert 0 < stats.critic_metrics["value/clipped_share"] < 1 and 0 < stats.loss_metrics["policy/clipped_share"] < 1


def test_a_step_that_runs_out_of_memory_counts_no_micro_batch_twice(monkeypatch):
    model = random_model("llama")
    learner = learner_of(copy.deepcopy(model), micro_batch_tokens=100, **FLAGS)
    backward, calls = learner.critic.backward, []

    def failing_once(*arguments):
        calls.append(backward(*arguments))
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(learner.critic, "backward", failing_once)
    assert_as_by_hand(learner, model, ppo_groups(model))
    assert learner._batcher.token_budget < 100


def test_the_loss_scale_of_float16_leaves_the_heads_gradient_alone():
    model = random_model("llama")
    groups, head = ppo_groups(model), random_head(model.config.hidden_size, 0)
    _, exact, _ = our_gradients(learner_of(copy.deepcopy(model), **FLAGS), groups, head, head)
    _, narrow, stats = our_gradients(learner_of(model.half(), **FLAGS), groups, head, head)
    assert stats.loss_scale > 1 and distance(narrow, exact) < 0.01


@pytest.mark.parametrize("unit", [1.0, 1000.0])
def test_an_update_goes_its_rates_share_of_the_way_to_the_ridge_regression_at_any_scale_of_reward(unit):
    model = random_model("llama")
    learner = learner_of(copy.deepcopy(model), algorithm="ppo", critic_lr=0.4, micro_batch_tokens=10)
    groups = lone_groups(1)
    for group in groups:
        group.scores[0] *= unit
    learn(learner, 1, groups)

    with torch.no_grad():
        hidden = model.model(torch.tensor([each.tokens[0] for each in groups]))[0][:, 3:-1].flatten(0, 1).double()
    states, returns = hidden / hidden.norm(dim=1, keepdim=True), torch.tensor([each.scores * 3 for each in groups])
    left, spread, right = torch.linalg.svd(states - states.mean(0), full_matrices=False)
    slopes = right.T @ (spread / (spread**2 + DAMPING * len(states)) * (left.T @ returns.flatten().double()))
    fit = torch.cat([slopes, (returns.mean() - states.mean(0) @ slopes)[None]])
    assert distance(head_of(learner), 0.4 * fit) < 1e-3


def test_in_its_warm_up_the_critic_learns_alone_and_then_the_policys_schedule_begins():
    flags = {"critic_warmup_steps": 12, "warmup_steps": 2, "lr": 1e-3, "training_steps": 14}
    learner = learner_of(model := random_model("llama"), algorithm="ppo", weight_decay=0.1, **flags)
    before = weights(model)
    first, *_, last = (learn(learner, step, lone_groups(step)) for step in range(1, 13))
    assert torch.equal(weights(model), before) and (last["train/lr"], last["train/skipped"]) == (0, None)
    assert (first["value/explained_variance"], first["value/loss"]) == (0, pytest.approx(0.25))
    assert last["value/explained_variance"] > 0.5 and last["value/loss"] < 0.1
    line = progress_line(first | {"step": 1, "weight_version": 1, "time/step": 1, "queue/dropped": 0}, 14)
    assert "value loss 0.250 (explains 0.00; the policy waits)" in line

    assert [learn(learner, step, lone_groups(step))["train/lr"] for step in (13, 14)] == [5e-4, 1e-3]
    assert not torch.equal(weights(model), before)


def test_equal_rewards_teach_only_the_critic_and_a_step_is_skipped_if_it_knew_them():
    learner = learner_of(model := random_model("llama"), algorithm="ppo", weight_decay=0.1, lr=1e-3)
    before = weights(model)
    assert learn(learner, 1, lone_groups(1, reward=0.0))["train/skipped"] == "tied"
    metrics = learn(learner, 2, lone_groups(2, reward=1.0))
    assert (metrics["train/skipped"], metrics["value/explained_variance"]) == (None, None)
    assert torch.equal(weights(model), before) and head_of(learner)[-1] > 0


def test_further_updates_on_a_batch_are_clipped_around_its_first_values():
    def clipped_share(updates):
        learner = learner_of(random_model("llama"), algorithm="ppo", value_clip=0.01, updates_per_batch=updates)
        return learn(learner, 1, lone_groups(1))["value/clipped_share"]

    assert clipped_share(1) == 0 and clipped_share(3) > 0.2


def test_what_cannot_learn_is_warned_of(caplog):
    learn(learner_of(random_model("llama")), 1, lone_groups(1))
    assert "a group of one has no baseline" in caplog.text
    caplog.clear()
    learn(learner_of(random_model("llama"), algorithm="ppo", critic_warmup_steps=10), 1, lone_groups(1))
    assert "only the critic will learn" in caplog.text and "no baseline" not in caplog.text


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        (torch.bfloat16, {"offload_optimizer": True, "critic_warmup_steps": 1, "kl_coef": 0.1}),
        (torch.float32, {"weight_bridge_mode": "lora_only", "optimizer": "adafactor"}),
    ],
)
def test_a_resume_goes_on_with_the_same_critic_which_the_saved_model_lacks(model_folder, tmp_path, dtype, flags):
    flags |= {"model_name": model_folder("llama"), "lr": 1e-4}
    whole, resumed, plain = (
        learner_of(load(model_folder("llama")).to(dtype), **flags | more)
        for more in ({"algorithm": "ppo"}, {"algorithm": "ppo"}, {"critic_warmup_steps": 0})
    )
    if whole.model.spec.lora:
        fill_adapter(whole.model.module)
    for step in range(1, 5):
        learn(whole, step, lone_groups(step))
        if step == 2:
            save(whole, folder := tmp_path / "step_2", 2, algorithm="ppo", **flags)
    restore(resumed, read_checkpoint(folder, config_of(algorithm="ppo", **flags)))
    for step in (3, 4):
        learn(resumed, step, lone_groups(step))
    assert torch.equal(head_of(resumed), head_of(whole)) and head_of(whole).any()
    assert torch.equal(weights(resumed.model.module), weights(whole.model.module))

    plain.save(tmp_path / "plain")
    names = [{key for file in each.glob("*.safetensors") for key in load_file(file)} for each in tmp_path.iterdir()]
    assert names[0] == names[1] != set()


def test_a_checkpoint_guards_its_critic(model_folder, tmp_path):
    flags = {"model_name": model_folder("llama"), "algorithm": "ppo"}
    learner = learner_of(load(model_folder("llama")), **flags)
    save(learner, folder := tmp_path / "step_1", **flags)
    with raising("cannot_resume", naming="--algorithm was ppo, not grpo"):
        read_checkpoint(folder, config_of(model_name=model_folder("llama")))
    flip_bit(folder / "training_state/critic/value_head.safetensors", at=-1)
    with pytest.raises(Damaged, match="value_head"):
        read_checkpoint(folder, config_of(**flags))

    learner.critic.head[0] = torch.nan
    with raising("weights_not_finite", naming="the value head"):
        save(learner, tmp_path / "step_2", 2, **flags)
