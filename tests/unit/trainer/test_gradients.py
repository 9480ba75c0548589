"""The step's gradient, against GRPO written out one sequence at a time."""

import copy
import math
import random

import pytest
import torch

from grpo_trainer.algorithms.objectives import OBJECTIVES
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.trainer.optimizer import Optimizer
from grpo_trainer.wire.atropos import PostedGroup
from grpo_trainer.wire.weights import WeightVersion
from tests.support.learning import (
    config_of,
    distance,
    gradient,
    learn,
    learner_of,
    our_pass,
    sampled_group,
    samples_of,
    step_groups,
)
from tests.support.models import plain_logprobs, random_model


def clipped_gain(now, old, advantage):
    ratio = (now - old).exp()
    return min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def naive_gradient(model, groups, gain=clipped_gain):
    terms = []
    for group in groups:
        rewards = torch.tensor(group.scores, dtype=torch.float64)
        advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6)
        for row, tokens in enumerate(group.tokens):
            start = group.masks[row].count(-100)
            now = plain_logprobs(model, tokens[:start], tokens[start:], group.generation_params["temperature"])
            terms += [
                gain(*pair, advantages[row]) for pair in zip(now, group.inference_logprobs[row][start:], strict=True)
            ]
    (-sum(terms) / len(terms)).backward()
    return gradient(model)


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma2"])
@pytest.mark.parametrize("max_tokens", [1, 70, 10_000])
def test_the_gradient_is_the_naive_one_however_the_step_is_cut(family, max_tokens):
    model = random_model(family)
    groups = step_groups(model)
    stats = our_pass(model, groups, max_tokens)
    ours, naive = gradient(model), naive_gradient(model, groups)
    assert 0 < stats.metric_sums["policy/clipped_share"] < stats.tokens
    assert (ours - naive).norm() < 1e-5 * naive.norm()


@pytest.mark.parametrize("tied_head", [False, True])
@pytest.mark.parametrize("max_tokens", [70, 10_000])
def test_an_embeddings_sparse_gradient_adds_up_to_the_naive_one(tied_head, max_tokens):
    model = random_model("llama", tie_word_embeddings=tied_head)
    groups = step_groups(model)
    naive = naive_gradient(model, groups)
    learner = learner_of(model, micro_batch_tokens=max_tokens, max_grad_norm=1e9)
    learner.forward_backward(*samples_of(groups, learner._options), 1)
    assert model.get_input_embeddings().sparse
    assert distance(torch.cat([each.gradient.flatten() for each in learner.optimizer._slots.values()]), naive) < 1e-5


def test_dppos_gradient_is_the_naive_one():
    def gain(now, old, advantage):
        moved_its_way = (now.exp() - math.exp(old)) * advantage.sign()
        return (now - old).exp() * advantage * (moved_its_way <= 0.2)

    model = random_model("qwen2")
    for logprobs in (groups := step_groups(model))[0].inference_logprobs:
        logprobs[-1] = math.log(0.25)  # From there, a random model's probability has fallen by over 0.2.
    stats = our_pass(model, groups, objective="dppo")
    assert stats.metric_sums["policy/clipped_share"] == 2
    assert distance(gradient(model), naive_gradient(model, groups, gain)) < 1e-5


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_no_objectives_gradient_depends_on_the_cuts(name, dtype, bound):
    model = random_model("qwen2").to(dtype)
    groups = step_groups(model, noise=0.5 if dtype == torch.float32 else 0.05)  # Rounding must not cross the clip.

    def summed(max_tokens):
        own = copy.deepcopy(model)
        optimizer = Optimizer(dict(own.named_parameters()), config_of().optimization, Ranks())
        our_pass(own, groups, max_tokens, objective=name, entropy_coef=0.01)
        return torch.cat([slot.gradient.flatten() for slot in optimizer._slots.values()])

    whole = summed(10_000)
    distances = [distance(summed(max_tokens), whole) for max_tokens in (1, 60, 100)]
    print(max(distances))
    assert 0 < max(distances) < bound


@pytest.mark.parametrize("name", ["token_grpo", "grpo", "dr_grpo"])
def test_masked_answers_leave_the_gradient_and_its_denominator(name):
    model = random_model("llama")
    group = sampled_group(model, random.Random(0), [0.0] * 4)
    group.advantages = per_sequence(group, [1, -2, 3, 4])
    group.finish_reasons = ["stop", "stop", "length", "length"]
    our_pass(model, [group], objective=name, mask_truncated=True)
    ours = gradient(model)
    group.masks[2:] = [[-100] * len(each) for each in group.masks[2:]]
    our_pass(model, [group], objective=name)
    assert distance(ours, gradient(model)) < 1e-6

    group.finish_reasons = ["length"] * 4
    assert learn(learner_of(model, objective=name, mask_truncated=True), 1, [group])["train/skipped"] == "empty"


def test_dr_grpo_divides_by_the_stated_budget_and_not_by_the_deviation():
    model = random_model("llama")
    group = sampled_group(model, random.Random(0), [0.0, 3.0])
    stats = our_pass(model, [group], objective="dr_grpo")
    ours, weights = gradient(model), per_sequence(group, [-1.5, 1.5])
    assert distance(ours, weighted_cross_entropy_gradient(model, group, weights, 1.0) * stats.tokens / 40) < 1e-5


def test_the_gap_covers_tied_groups_and_only_the_current_version():
    model = random_model("llama")
    groups = step_groups(model, noise=0)
    assert our_pass(model, groups).gap_max < 1e-5
    for logprobs in groups[2].inference_logprobs:
        logprobs[-1] -= 0.25
    assert our_pass(model, groups).gap_max == pytest.approx(0.25, abs=1e-5)
    groups[2].weight_version = WeightVersion("attempt", 3)
    assert our_pass(model, groups).gap_max < 1e-5
    assert our_pass(model, groups, version=None).gap_tokens == 0


def test_one_tied_answer_in_eight_is_measured_and_stands_for_the_rest_in_the_entropy():
    model, rng = random_model("llama"), random.Random(0)
    mixed, tied = sampled_group(model, rng, [0.0, 1.0], noise=0), sampled_group(model, rng, [1.0] * 2, noise=0)
    tied.generation_params["temperature"] = 0.05  # So that its entropy is unlike the other's.
    for name in ("tokens", "masks", "scores", "inference_logprobs"):
        setattr(tied, name, getattr(tied, name)[:1] * 16)
    stats, whole = our_pass(model, [mixed, tied]), our_pass(model, [mixed, tied], entropy_coef=0.1)
    assert stats.scored_tokens - stats.loss_tokens == (stats.tokens - stats.loss_tokens) / 8
    assert whole.scored_tokens == whole.tokens
    assert stats.entropy_sum / stats.entropy_tokens == pytest.approx(whole.entropy_sum / whole.tokens)


def test_without_sampler_logprobs_the_ratio_is_one_and_there_is_no_gap():
    model = random_model("qwen2")
    groups = step_groups(model, noise=0)
    naive = naive_gradient(model, groups)
    groups[0].inference_logprobs = None
    for group in groups[1:]:
        group.inference_logprobs = per_sequence(group, [1.0] * 4)
    stats = our_pass(model, groups)
    assert (stats.gap_tokens, stats.tokens_without_logprob) == (0, stats.scored_tokens)
    assert (gradient(model) - naive).norm() < 1e-4 * naive.norm()


def test_a_groups_own_advantages_overrides_and_masks_are_honoured():
    group = PostedGroup(
        tokens=[[1, 2, 3, 4, 5], [1, 2, 3], [1, 2]],
        masks=[[-100, 1, -100, 1, -100], [-100, 2, 3], [-100, -100]],
        scores=[0, 1, 2],
        advantages=[[9, 0.5, 9, -0.5, 9], [9, 1, 1], [9, 9]],
        overrides=[{"temperature": 0.5}, {"set_advantage_to_zero": True}],
        group_overrides={"temperature": 2.0},
    )
    assert [
        (each.tokens.tolist(), each.positions.tolist(), each.arrays["advantages"].tolist(), each.temperature)
        for each in samples_of([group], config_of())[0]
    ] == [
        ([1, 2, 3, 4, 5], [1, 3], [0.5, -0.5], 0.5),
        ([1, 2, 3], [1, 2], [0, 0], 2.0),
    ]


def weighted_cross_entropy_gradient(model, group, weights, temperature):
    """At a ratio of 1 the objective is the log-likelihood, each token weighted by its advantage."""
    terms = []
    for tokens, mask, row in zip(group.tokens, group.masks, weights, strict=True):
        start = mask.count(-100)
        terms += plain_logprobs(model, tokens[:start], tokens[start:], temperature) * torch.tensor(row[start:])
    (-sum(terms) / len(terms)).backward()
    return gradient(model)


def per_sequence(group, values):
    return [[value] * len(tokens) for tokens, value in zip(group.tokens, values, strict=True)]


@pytest.mark.parametrize("case", ["advantages", "some advantages", "zeroed", "sft", "one sft", "unstated temperature"])
def test_advantages_and_overrides_change_the_gradient_as_specified(case):
    model, rng = random_model("llama"), random.Random(1)
    temperature = 0.5 if case == "unstated temperature" else 1.0
    group = sampled_group(model, rng, [0.0, 0.0, 2.0, 2.0], temperature, noise=0.5 if case == "sft" else 0)
    weights = per_sequence(group, [-1, -1, 1, 1])
    own = [[rng.uniform(-2, 2) for _ in tokens] for tokens in group.tokens]
    if case == "advantages":
        group.advantages = weights = own
    elif case == "some advantages":
        group.advantages, weights[1] = [[], own[1]], own[1]
    elif case == "zeroed":  # After normalising: the others keep their values.
        group.overrides, weights = [{}, {}, {"set_advantage_to_zero": True}], per_sequence(group, [-1, -1, 0, 1])
    elif case == "sft":  # Rewards and sampler log-probs play no part.
        group.group_overrides, weights = {"sft": True}, per_sequence(group, [1, 1, 1, 1])
    elif case == "one sft":
        group.overrides, weights = [{"sft": True}], per_sequence(group, [1, -(2**0.5), 0.5**0.5, 0.5**0.5])
    else:
        group.generation_params = None
    our_pass(model, [group], temperature=temperature)
    ours, expected = gradient(model), weighted_cross_entropy_gradient(model, group, weights, temperature)
    assert (ours - expected).norm() < 1e-4 * expected.norm()


def test_a_mask_that_trains_on_the_first_token_is_tolerated():
    [sample], _ = samples_of([PostedGroup([[5, 6, 7]], [[1, 1, 1]], [1.0], group_overrides={"sft": True})], config_of())
    assert (sample.positions.tolist(), sample.arrays["advantages"].tolist()) == ([1, 2], [1.0, 1.0])
