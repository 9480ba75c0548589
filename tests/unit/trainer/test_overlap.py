"""A gradient that is added up from parts of a batch, against the whole batch's."""

import copy
from unittest.mock import patch

import pytest
import torch

from grpo_trainer.algorithms.objectives import OBJECTIVES
from grpo_trainer.bridge.trainer.servers import Servers
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.trainer.overlap import may_overlap
from grpo_trainer.wire.weights import WorkerInfo
from tests.support.learning import VERSION, config_of, distance, learn, learner_of, step_groups, weights
from tests.support.models import random_model
from tests.support.ranks import fill_adapter, gradient_of, gradient_of_parts
from tests.unit.trainer.test_gradients import naive_gradient


def assert_as_in_one_piece(learner, groups, parts):
    ours, stats = gradient_of_parts(learner, groups, parts, VERSION)
    expected, _, whole = gradient_of(learner, groups, VERSION)
    print(f"off by {distance(ours, expected):.1e}")
    assert distance(ours, expected) < 1e-5
    for name in ("tokens", "loss_tokens", "loss", "grad_norm", "lr", "loss_metrics"):
        assert getattr(stats, name) == pytest.approx(getattr(whole, name), rel=1e-4, abs=1e-6), name


@pytest.mark.parametrize("parts", [[[0]], [[2]], [[0], [1]], [[0, 1, 2]], [[1], [2, 0]]], ids=str)
def test_the_parts_add_up_to_the_naive_gradient(parts):
    groups = step_groups(model := random_model("llama"))
    naive = naive_gradient(model, groups)
    ours, _ = gradient_of_parts(learner_of(model, max_grad_norm=1e9), groups, parts, VERSION)
    assert distance(ours, naive) < 1e-5


@pytest.mark.parametrize(
    "flags",
    [
        *({"objective": each} for each in OBJECTIVES),
        {"advantage": "leave_one_out", "entropy_coef": 0.1},
        {"max_grad_norm": 1e-3},
        {"offload_optimizer": True, "gradient_checkpointing": True, "micro_batch_tokens": 70},
        {"weight_bridge_mode": "lora_only", "kl_coef": 0.5},
    ],
    ids=str,
)
def test_the_parts_add_up_under_every_option(flags):
    groups = step_groups(model := random_model("llama"))
    groups[1].finish_reasons = ["length", "stop", "stop", "stop"]
    learner = learner_of(model, **{"max_grad_norm": 1e9, "mask_truncated": True} | flags)
    if "kl_coef" in flags:
        fill_adapter(learner.model.module)
    assert_as_in_one_piece(learner, groups, [[1], [0]])


def after_a_step(model, groups, early=(), prepare=lambda learner: None, **flags):
    """How far the weights have moved, and the step's metrics. AdamW with a large epsilon moves as the gradient does."""
    learner = learner_of(own := copy.deepcopy(model), lr=0.1, adam_epsilon=1.0, max_grad_norm=1e9, **flags)
    metrics = learn(learner, 1, groups, VERSION, early=early, before_the_rest=lambda: prepare(learner))
    return weights(own) - weights(model), metrics


def test_further_updates_on_the_batch_have_the_whole_steps_weights():
    groups = step_groups(model := random_model("llama"))
    (ours, metrics), (expected, plain) = (
        after_a_step(model, groups, early, updates_per_batch=3) for early in ([groups[1]], [])
    )
    assert distance(ours, expected) < 1e-4 and metrics["policy/loss"] == pytest.approx(plain["policy/loss"], rel=1e-4)
    assert 0 < metrics["time/overlapped"] < metrics["time/train"] and "time/overlapped" not in plain


def test_a_group_that_is_left_out_of_the_batch_leaves_no_trace():
    stray, *groups = step_groups(model := random_model("llama"))
    ours, metrics = after_a_step(model, groups, [stray, groups[0]])
    assert torch.equal(ours, after_a_step(model, groups)[0]) and "time/overlapped" not in metrics


def test_running_out_of_memory_in_a_later_part_loses_no_earlier_one():
    def fail_once(learner):
        def refuse(*_):
            hook.remove()
            raise torch.OutOfMemoryError

        hook = learner.model.module.model.layers[-1].register_forward_pre_hook(refuse)

    groups = step_groups(model := random_model("llama"))
    ours, metrics = after_a_step(model, groups, groups[:1], fail_once)
    assert distance(ours, after_a_step(model, groups)[0]) < 1e-4 and "time/overlapped" not in metrics


def test_a_batch_of_ties_is_skipped():
    tied = [step_groups(model := random_model("llama"), seed=seed)[2] for seed in range(2)]
    moved, metrics = after_a_step(model, tied, tied[:1])
    assert metrics["train/skipped"] == "tied" and not moved.any()


@pytest.mark.parametrize(
    "flags",
    [
        *({"overlap": False}, {"max_staleness": 1}, {"sync_every": 2}, {"colocate": True}, {"dtype": torch.float16}),
        *({"advantage": "batch"}, {"algorithm": "ppo"}, {"weight_bridge_mode": "lora_only", "lora_dropout": 0.1}),
    ],
    ids=str,
)
def test_what_needs_the_whole_batch_waits_for_it(flags):
    def overlaps(dtype=torch.float32, **flags):
        flags = {"max_staleness": 0, "weight_bridge_mode": "shared_vllm"} | flags
        learner = learner_of(random_model("llama").to(dtype), **flags)
        return may_overlap(learner._options, learner.model)

    assert overlaps() and not overlaps(**flags)


@pytest.mark.parametrize(("served_on", "competes"), [(["GPU-a"], False), (["GPU-a", "GPU-b"], True), (["cpu"], False)])
def test_a_trainer_competes_with_a_worker_on_its_gpu(served_on, competes):
    servers = Servers(config_of(), resuming=False)
    servers.lone_link().workers = [WorkerInfo(each, None) for each in served_on]
    with patch("grpo_trainer.base.devices.gpu_uuid", "ab".__getitem__):
        assert servers.compete_with(Ranks("cuda:1")) == competes
