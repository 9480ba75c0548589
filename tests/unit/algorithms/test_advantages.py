"""The advantages that --advantage names, against their formulas."""

import numpy as np
import pytest

from grpo_trainer.algorithms.advantages import ADVANTAGES, group_advantages
from grpo_trainer.algorithms.algorithm import Algorithm
from grpo_trainer.algorithms.objectives import OBJECTIVES
from grpo_trainer.config.training import AlgorithmOptions
from grpo_trainer.wire.episodes import Episode, Group, Sample


def episode(reward, **fields):
    return Episode([Sample([0, 0], [1])], reward, **fields)


def advantages(rewards, others=(), **flags):
    groups = [Group([*map(episode, each)]) for each in rewards] + [Group([each]) for each in others]
    samples = Algorithm(AlgorithmOptions(**flags), 9).prepare(groups, None)
    return [sample.arrays["advantages"].item() for sample in samples[: sum(map(len, rewards))]]


def test_advantages_are_centred_and_by_choice_standardised():
    rewards = np.array([0.0, 1.0, 1.0, 0.25, -2.0])
    assert group_advantages(rewards.tolist()) == pytest.approx((rewards - rewards.mean()) / rewards.std(), rel=1e-5)
    assert group_advantages(rewards.tolist(), scaled=False) == pytest.approx(rewards - rewards.mean())
    assert [name for name, each in OBJECTIVES.items() if not each.scaled_advantages] == ["dr_grpo"]


@pytest.mark.parametrize("reward", [0.35, 0.7, 0.95])
@pytest.mark.parametrize("size", [1, 3, 7])
def test_a_tied_group_gets_exact_zeros(reward, size):
    assert group_advantages([reward] * size) == [0.0] * size


def test_rounding_residue_is_no_advantage():
    assert max(map(abs, group_advantages([0.1 + 0.2, 0.3, 0.3]))) < 1e-9


@pytest.mark.parametrize("name", ADVANTAGES)
def test_a_step_of_equal_rewards_gets_exact_zeros_under_every_rule(name):
    assert advantages([[0.35] * 7, [0.35]], advantage=name) == [0] * 8


def test_leave_one_out_compares_each_reward_with_the_mean_of_the_others():
    rewards = [0.0, 1.0, 1.0, 0.25, -2.0]
    expected = [reward - np.delete(rewards, at).mean() for at, reward in enumerate(rewards)]
    assert advantages([rewards, [5.0]], advantage="leave_one_out") == pytest.approx([*expected, 0])


def test_batch_centres_in_the_group_and_scales_by_the_steps_graded_episodes():
    rewards = np.array([[0.0, 1.0, 1.0], [0.5, 0.5, 0.51], [3.0, 3.0, 3.0]])
    ungraded = [episode(99.0, scored=False), episode(99.0, supervised=True)]
    expected = (rewards - rewards.mean(1, keepdims=True)).flatten()
    assert advantages(rewards.tolist(), ungraded, advantage="batch") == pytest.approx(expected / rewards.std(), 1e-5)
    assert advantages(rewards.tolist(), advantage="batch", advantage_scale="none") == pytest.approx(expected)


def test_batch_compares_a_lone_episode_with_the_step():
    rewards = np.array([0.0, 1.0, 1.0, 4.0])
    expected = (rewards - rewards.mean()) / rewards.std()
    assert advantages(rewards[:, None].tolist(), advantage="batch") == pytest.approx(expected, 1e-5)
