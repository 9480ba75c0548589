from collections import Counter

import pytest

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.rollout_api.queue import GroupQueue
from tests.support.groups import group, registration, sweep, take
from tests.support.posts import add

TIED = [0.5, 0.5]


def replaying(store, batch_size, **options):
    queue = GroupQueue(store, QueueOptions(**options), seed=0)
    queue.register(registration(None, batch_size=batch_size))
    return queue


def step(queue, **fields):
    """Post just as many groups of two as the batch needs. Returns its fresh groups and its replayed ones."""
    add(queue, [group(2, **fields) for _ in range(queue.fresh_per_batch() // 2)])
    batch = take(queue)
    return [each for each in batch if not each.replayed], [each for each in batch if each.replayed]


@pytest.mark.parametrize(
    ("priority", "scores", "expected"),
    [
        ("reward", [[0, 2], [1, 3], [4.5, 5.5]], [1 / 8, 2 / 8, 5 / 8]),
        ("reward", [[-3, -1], [-2, 0], [0, 2]], [0, 1 / 4, 3 / 4]),
        ("advantage", [[0, 2], [1, 7], [9, 9.5]], [4 / 17, 12 / 17, 1 / 17]),
    ],
)
def test_frequencies_follow_the_priorities(store, priority, scores, expected):
    queue = replaying(store, 6, replay_fraction=1 / 3, replay_priority=priority, replay_max_age=10_000)
    add(queue, [group(2, scores=each, group_id=str(index)) for index, each in enumerate(scores)])
    take(queue)
    drawn = Counter(each.group_id for _ in range(2000) for each in step(queue, scores=TIED)[1])
    assert drawn.total() == 2000
    assert [drawn[name] / 2000 for name in "012"] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.75])
def test_the_chosen_fraction_is_mixed_in_even_when_it_is_no_whole_group(store, fraction):
    queue = replaying(store, 8, replay_fraction=fraction)
    replayed = sum(len(step(queue)[1]) for _ in range(200))
    assert replayed / 800 == pytest.approx(fraction, abs=0.01)
    assert (queue.ledger.replayed, queue.ledger.trained, queue.ledger.accepted) == (replayed, *[800 - replayed] * 2)


def test_a_group_comes_back_unchanged_until_its_age_limit(store):
    queue = replaying(store, 4, replay_fraction=0.5, replay_max_age=3)
    original = group(2, inference_logprobs=[[1.0, -0.125], [1.0, -7.0]])
    add(queue, [original, group(2, scores=TIED)])
    take(queue)
    original.replayed = True
    assert [step(queue, scores=TIED)[1] for _ in range(5)] == [[original]] * 3 + [[]] * 2


def test_the_store_keeps_only_the_newest_groups(store):
    queue = replaying(store, 4, replay_fraction=0.5, replay_capacity=3, replay_max_age=1000)
    trained = []
    for _ in range(60):
        fresh, replayed = step(queue)
        assert all(each.group_id in trained[-3:] for each in replayed)
        trained += [each.group_id for each in fresh]
    assert store.value("SELECT count(*) FROM replay") == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"inference_logprobs": None},
        {"inference_logprobs": [[1.0, 1.0]] * 2},
        {"inference_logprobs": [[1.0, -0.5]]},
        {"overrides": [{"set_advantage_to_zero": True}] * 2},
    ],
)
def test_a_group_without_logprobs_or_without_advantages_is_not_replayed(store, fields):
    queue = replaying(store, 4, replay_fraction=0.5)
    assert not any(step(queue, **fields)[1] for _ in range(3))


def test_a_late_acknowledgement_does_not_renew_a_groups_age(store):
    queue = replaying(store, 4, replay_fraction=0.5, replay_max_age=2)
    add(queue, [group(2), group(2)] + [group(2, scores=TIED) for _ in range(6)])
    for _ in range(4):
        take(queue, acknowledged=False)
    queue.acknowledge(4)
    sweep(queue)
    assert step(queue)[1] == []
