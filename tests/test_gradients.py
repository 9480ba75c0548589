"""The step's gradient, against GRPO written out one sequence at a time."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.trainer import report
from grpo_trainer.trainer.gradients import accumulate_gradients
from grpo_trainer.trainer.samples import Sample, micro_batches, samples_of
from grpo_trainer.wire.rollouts import Group
from grpo_trainer.wire.weights import WeightVersion
from tests.support.models import plain_logprobs, random_model

VERSION = WeightVersion("attempt", 4)
SYSTEM_PROMPT = list(range(20, 45))


@torch.no_grad()
def sampled_group(model, rng, scores, temperature, noise):
    """With noise, the sampler's log-probs are far enough from the model's for some tokens to be clipped."""
    prompt = SYSTEM_PROMPT + rng.choices(range(250), k=rng.randint(1, 9))
    answers = [rng.choices(range(250), k=rng.randint(1, 20)) for _ in scores]
    logprobs = [plain_logprobs(model, prompt, answer, temperature).tolist() for answer in answers]
    return Group(
        tokens=[prompt + answer for answer in answers],
        masks=[[-100] * len(prompt) + answer for answer in answers],
        scores=scores,
        inference_logprobs=[
            [1.0] * len(prompt) + [each - rng.uniform(-noise, noise) for each in row] for row in logprobs
        ],
        generation_params={"temperature": temperature},
        weight_version=VERSION,
    )


def step_groups(model, noise=0.5):
    rng = random.Random(0)
    kinds = [([0.0, 1.0, 1.0, 0.3], 1.0), ([2.0, -1.0, 0.0, 0.0], 0.6), ([0.7] * 4, 1.0)]
    return [sampled_group(model, rng, scores, temperature, noise) for scores, temperature in kinds]


def gradient(model):
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return flat


def our_pass(model, groups, max_tokens=10_000, version=VERSION):
    return accumulate_gradients(
        model, [each for group in groups for each in samples_of(group)], max_tokens, 0.2, version
    )


def naive_gradient(model, groups):
    terms = []
    for group in groups:
        rewards = torch.tensor(group.scores, dtype=torch.float64)
        advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6)
        for row, tokens in enumerate(group.tokens):
            start = group.masks[row].count(-100)
            now = plain_logprobs(model, tokens[:start], tokens[start:], group.generation_params["temperature"])
            for ratio in (now - torch.tensor(group.inference_logprobs[row][start:])).exp():
                terms.append(min(ratio * advantages[row], ratio.clamp(0.8, 1.2) * advantages[row]))
    (-sum(terms) / len(terms)).backward()
    return gradient(model)


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma2"])
@pytest.mark.parametrize("max_tokens", [1, 120, 200, 10_000])
def test_the_gradient_is_the_naive_one_however_the_step_is_cut(family, max_tokens):
    model = random_model(family)
    groups = step_groups(model)
    stats = our_pass(model, groups, max_tokens)
    ours, naive = gradient(model), naive_gradient(model, groups)
    assert 0 < stats.clipped_tokens < stats.tokens
    assert (ours - naive).norm() < 1e-5 * naive.norm()


def test_the_gap_covers_tied_groups_and_only_the_current_version():
    model = random_model("llama")
    groups = step_groups(model, noise=0)
    assert our_pass(model, groups).gap_max < 1e-5
    groups[2].inference_logprobs[1][-1] -= 0.25
    assert our_pass(model, groups).gap_max == pytest.approx(0.25, abs=1e-5)
    groups[2].weight_version = WeightVersion("attempt", 3)
    assert our_pass(model, groups).gap_max < 1e-5
    assert our_pass(model, groups, version=None).gap_tokens == 0


def test_without_sampler_logprobs_the_ratio_is_one_and_there_is_no_gap():
    model = random_model("qwen2")
    groups = step_groups(model, noise=0)
    naive = naive_gradient(model, groups)
    groups[0].inference_logprobs = None
    groups[1].inference_logprobs = groups[2].inference_logprobs = [[1.0] * 100] * 4
    stats = our_pass(model, groups)
    assert (stats.gap_tokens, stats.tokens_without_logprob) == (0, stats.tokens)
    assert (gradient(model) - naive).norm() < 1e-4 * naive.norm()


def test_a_groups_own_advantages_overrides_and_masks_are_honoured():
    group = Group(
        tokens=[[1, 2, 3, 4, 5], [1, 2, 3], [1, 2]],
        masks=[[-100, 1, -100, 1, -100], [-100, 2, 3], [-100, -100]],
        scores=[0, 1, 2],
        advantages=[[9, 0.5, 9, -0.5, 9], [9, 1, 1], [9, 9]],
        overrides=[{"temperature": 0.5}, {"set_advantage_to_zero": True}],
        group_overrides={"temperature": 2.0},
    )
    assert [(each.tokens, each.positions, each.advantages, each.temperature) for each in samples_of(group)] == [
        ([1, 2, 3, 4], [1, 3], [0.5, -0.5], 0.5),
        ([1, 2, 3], [1, 2], [0, 0], 2.0),
    ]


@given(st.lists(st.integers(2, 50), max_size=40), st.integers(50, 300))
def test_micro_batches_hold_every_sample_once_within_the_budget(lengths, budget):
    samples = [Sample([index] * length, 1.0, None, [1], [0.0], [1.0]) for index, length in enumerate(lengths)]
    batches = micro_batches(samples, budget)
    assert sorted(each.tokens[0] for batch in batches for each in batch) == list(range(len(lengths)))
    assert all(len(batch) * max(len(each.tokens) for each in batch) <= budget for batch in batches)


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
    accumulate_gradients(model, samples_of(group, temperature), 10_000, 0.2, VERSION)
    ours, expected = gradient(model), weighted_cross_entropy_gradient(model, group, weights, temperature)
    assert (ours - expected).norm() < 1e-4 * expected.norm()


def test_a_mask_that_trains_on_the_first_token_is_tolerated():
    [sample] = samples_of(Group([[5, 6, 7]], [[1, 1, 1]], [1.0], group_overrides={"sft": True}))
    assert (sample.positions, sample.advantages) == ([1, 2], [1.0, 1.0])


def test_a_temperature_that_only_the_sampler_applied_draws_a_warning():
    model = random_model("qwen2")
    group = sampled_group(model, random.Random(0), [0.0, 1.0], temperature=0.6, noise=0)
    assert report.warnings(our_pass(model, [group])) == set()
    group.generation_params = None
    assert ["--temperature" in each for each in report.warnings(our_pass(model, [group]))] == [True]
