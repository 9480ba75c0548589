"""GAE against its definition, and which rewards reach which tokens."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from grpo_trainer.algorithms.choice import make_algorithm
from grpo_trainer.algorithms.ppo import clipped_value_loss, gae
from grpo_trainer.config.roles import EnvConfig, RunConfig
from grpo_trainer.trainer.metrics import rollout_metrics
from grpo_trainer.wire.atropos import PostedGroup, read_post, to_group, to_posted
from grpo_trainer.wire.episodes import Episode, Group, Sample
from grpo_trainer.wire.posted_checks import malformed
from tests.support.errors import raising
from tests.support.learning import VERSION, config_of


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (1, 0), (0.9, 0.8), (1, 0.95), (0, 1)])
@pytest.mark.parametrize("length", [1, 2, 40])
def test_gae_is_the_weighted_mean_of_the_n_step_advantages(gamma, lam, length):
    rewards, values = np.random.default_rng(length).normal(size=(2, length))

    def n_step(at, n):
        earned = sum(gamma**lag * rewards[at + lag] for lag in range(n))
        return earned + (gamma**n * values[at + n] if at + n < length else 0) - values[at]

    expected = [
        (1 - lam) * sum(lam ** (n - 1) * n_step(at, n) for n in range(1, length - at))
        + lam ** (length - at - 1) * n_step(at, length - at)
        for at in range(length)
    ]
    assert gae(rewards, values, gamma, lam) == pytest.approx(expected, abs=1e-12)


def test_the_clip_stops_a_value_only_once_it_has_moved_far_towards_its_return():
    values = torch.tensor([0.1, 0.5, -0.5, 3.0], requires_grad=True)
    losses, clipped = clipped_value_loss(values, torch.zeros(4), torch.ones(4), 0.2)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([0.405, 0.32, 1.125, 2.0])
    assert values.grad.tolist() == pytest.approx([-0.9, 0, -1.5, 2]) and clipped.tolist() == [False, True, False, False]


def episode(reward, length=2, arrays=None, **fields):
    return Episode([Sample(np.arange(length + 1), np.arange(1, length + 1), arrays or {})], reward, **fields)


def prepared(episodes, name, **flags):
    """An array of each sample, from groups of one, and a critic that values every token at 0.25."""
    critic = SimpleNamespace(values=lambda samples: [np.full(len(each.positions), 0.25) for each in samples])
    algorithm = make_algorithm(config_of(algorithm="ppo", **flags).learning, 64)
    return [each.arrays[name].tolist() for each in algorithm.prepare([Group([each]) for each in episodes], critic)]


def test_a_token_is_credited_with_what_is_earned_from_its_own_turn_on():
    turns = episode(3.5, 5, {"turn_rewards": [0, 1, 0, 2, 0]})  # A grader has added 0.5.
    assert prepared([turns], "returns") == [[3.5, 3.5, 2.5, 2.5, 0.5]]
    assert prepared([turns], "advantages", advantage_scale="none") == [[3.25, 3.25, 2.25, 2.25, 0.25]]


def test_a_failed_episode_ends_with_the_steps_worst_reward():
    failed = episode(0.0, 2, {"turn_rewards": [1, 0]}, failure="a tool raised")
    assert prepared([episode(-1.0), episode(-3.0), failed], "returns")[2] == [-3, -4]


def test_episodes_without_a_reward_of_their_own_teach_the_critic_nothing():
    others = [episode(9.0, scored=False), episode(9.0, supervised=True), episode(9.0, finish_reason="length")]
    episodes = [episode(0.0), episode(1.0), *others, episode(9.0, 0)]
    assert prepared(episodes, "value_weights", mask_truncated=True) == [[0.25] * 2] * 2 + [[0, 0]] * 2
    advantages = np.array(prepared(episodes, "advantages", mask_truncated=True))
    assert advantages == pytest.approx(np.array([[-1, -1], [1, 1], [0, 0], [1, 1]]), abs=1e-5)


def test_equal_advantages_are_exact_zeros_and_a_reward_must_be_finite():
    assert prepared([episode(0.7, 3)] + [episode(0.7, 1) for _ in range(4)], "advantages") == [[0] * 3] + [[0]] * 4
    with raising("reward_invalid"):
        prepared([episode(np.nan)], "advantages")


@pytest.mark.parametrize(("gamma", "moves"), [(1, False), (0.9, True)])
def test_equal_rewards_do_not_train_the_policy_on_the_critics_error(gamma, moves):
    critic = SimpleNamespace(values=lambda samples: [1 + 1e-3 * each.positions for each in samples])
    algorithm = make_algorithm(config_of(algorithm="ppo", gae_gamma=gamma).learning, 64)
    samples = algorithm.prepare([Group([episode(1.0, length)]) for length in (2, 3)], critic)
    assert any(each.arrays["advantages"].any() for each in samples) == moves
    assert all(each.arrays["value_weights"].all() for each in samples)


def test_turn_rewards_survive_a_post():
    sent = Group([episode(3.5, 3, {"turn_rewards": [0, 1, 2], "sampler_logprobs": [-1] * 3})])
    sent.episodes.append(episode(1.0, 2, {"sampler_logprobs": [-1] * 2}))
    posted = read_post(msgspec.json.encode(to_posted(sent))).group
    assert (posted.turn_rewards, malformed(posted)) == ([{2: 1, 3: 2}, {}], None)
    first, second = (each.samples[0].arrays for each in to_group(posted).episodes)
    assert first["turn_rewards"].tolist() == [0, 1, 2] and "turn_rewards" not in second


@pytest.mark.parametrize("rewards", [[{0: 1}], [{1: 1}], [{3: 1}], [{-1: 1}], [{2: np.nan}], [{2: 1e30}], [{}, {}]])
def test_a_turn_reward_off_the_trained_tokens_or_out_of_range_is_refused(rewards):
    assert "turn_rewards" in malformed(PostedGroup([[5, 6, 7]], [[5, -100, 7]], [1.0], turn_rewards=rewards))


def test_a_steps_groups_of_one_are_tied_only_if_all_are_equal():
    def tied_share(*rewards):
        return rollout_metrics([Group([episode(each)]) for each in rewards], VERSION)["reward/tied_share"]

    assert (tied_share(0, 1, 1), tied_share(1, 1, 1), tied_share(1)) == (0, 1, None)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"gae_lambda": 0.9}, "--gae-lambda would have no effect"),
        ({"algorithm": "ppo", "advantage": "batch"}, "--advantage would have no effect"),
        ({"algorithm": "ppo", "group_size": 1, "dynamic_sampling": True}, "--dynamic-sampling"),
        ({"algorithm": "ppo", "group_size": 1, "replay_fraction": 0.5}, "--replay-fraction"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, named):
    with raising("flags_conflict", naming=named):
        RunConfig.from_flags(model_name="m", **flags)


def test_groups_of_one_are_refused_only_where_the_baseline_is_the_groups():
    for flags in ({"algorithm": "ppo"}, {"advantage": "batch"}):
        assert RunConfig.from_flags(model_name="m", group_size=1, **flags).group_size == 1
    assert EnvConfig.from_flags(group_size=1).group_size == 1
    with raising("flag_invalid", naming="--group-size 1"):
        RunConfig.from_flags(model_name="m", group_size=1, advantage="leave_one_out")
