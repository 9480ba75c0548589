"""The episode is the unit; and the places where a researcher changes the algorithm."""

import pytest

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.rollout_api.queue import GroupQueue
from grpo_trainer.wire.atropos import PostedGroup
from grpo_trainer.wire.posted_checks import malformed
from tests.support.errors import raising
from tests.support.groups import registration, take
from tests.support.learning import config_of, distance, gradient, learn, learner_of, our_pass, samples_of
from tests.support.models import plain_logprobs, random_model
from tests.support.posts import add
from tests.support.roles import ROOT

PROMPT = [20, 21, 22]
ANSWERS = [[7, 8], [9], [8, 8, 7], [9, 9, 9, 7], [7]]
POSTED = {
    "tokens": [PROMPT + each for each in ANSWERS],
    "masks": [[-100] * 3 + each for each in ANSWERS],
    "scores": [1.0, 0.0, 1.0, 1.0, 0.25],
    "episode_ids": ["a", "b", "a", "a", "c"],
    "generation_params": {"max_tokens": 16},
}


@pytest.mark.parametrize("objective", ["token_grpo", "grpo", "dr_grpo"])
def test_an_episode_of_three_samples_counts_once_in_its_baseline_and_in_the_loss(objective):
    model = random_model("llama")
    our_pass(model, [PostedGroup(**POSTED)], objective=objective)
    ours = gradient(model)

    logprobs = [plain_logprobs(model, PROMPT, each).sum() for each in ANSWERS]
    sums, lengths = [logprobs[0] + logprobs[2] + logprobs[3], logprobs[1], logprobs[4]], [9, 1, 1]
    centred = [reward - 1.25 / 3 for reward in (1.0, 0.0, 0.25)]
    deviation = (sum(each**2 for each in centred) / 3) ** 0.5 + 1e-6
    divisors = {
        "token_grpo": [11 * deviation] * 3,
        "grpo": [3 * each * deviation for each in lengths],
        "dr_grpo": [3 * 16] * 3,
    }
    (-sum(a * total / by for a, total, by in zip(centred, sums, divisors[objective], strict=True))).backward()
    print(f"off by {(error := distance(ours, gradient(model))):.1e}")
    assert error < 1e-5


def test_an_episode_of_three_samples_counts_once_in_the_metrics():
    metrics = learn(learner_of(random_model("llama")), 1, [PostedGroup(**POSTED)])
    assert metrics["reward/mean"] == pytest.approx(1.25 / 3)
    assert (metrics["episode/samples_mean"], metrics["completion/length_max"]) == (5 / 3, 9)
    assert metrics["batch/sequences_by_env"] == {"None": 3}


def test_an_episode_of_three_samples_counts_once_in_its_batch(store):
    queue = GroupQueue(store, QueueOptions())
    queue.register(registration(batch_size=6))
    add(queue, [PostedGroup(**POSTED, group_id="first")])
    assert (queue.waiting_episodes(), take(queue)) == (3, None)
    add(queue, [PostedGroup(**POSTED, group_id="second")])
    assert [each.episode_ids for each in take(queue)] == [POSTED["episode_ids"]] * 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"episode_ids": [0, 1]}, "has 2 items for 5"),
        ({"episode_ids": [0, 0, 1, 1, 2]}, "differ within episode 0"),
        ({"reward_parts": {"a": [1, 2, 3, 4, 5]}}, "reward_parts differ"),
    ],
)
def test_episode_ids_that_do_not_fit_are_refused(change, named):
    assert named in malformed(PostedGroup(**POSTED | change))


def advantages_by(name):
    samples, _ = samples_of([PostedGroup(**POSTED)], config_of(advantage=name))
    return [each.arrays["advantages"].tolist() for each in samples]


def test_the_example_advantages_rank_the_episodes():
    found = advantages_by(f"{ROOT}/examples/custom_advantage.py:by_rank")
    high = pytest.approx(2 / 3)
    assert found == [[high] * 2, [high] * 3, [high] * 4, [pytest.approx(-2 / 3)], [0.0]]
    assert advantages_by(f"{ROOT}/examples/custom_advantage.py:shorter_wins_ties") == found


def test_an_advantage_may_differ_by_token_across_an_episodes_samples(tmp_path):
    (tmp_path / "mine.py").write_text("def f(episodes): return [range(each.trained_tokens) for each in episodes]")
    assert advantages_by(f"{tmp_path}/mine.py:f") == [[0, 1], [2, 3, 4], [5, 6, 7, 8], [0], [0]]


@pytest.mark.parametrize(
    "result",
    [
        "None",
        "[1, 2]",
        "[1, 2, float('nan')]",
        "[[1, 2], 0, 0]",
        "['a', 0, 0]",
        "[None] * 3",
        "dict(enumerate(rewards))",
    ],
)
def test_advantages_that_do_not_fit_the_group_are_refused(tmp_path, result):
    (tmp_path / "mine.py").write_text(f"def f(rewards): return {result}")
    with raising("advantage_invalid"):
        advantages_by(f"{tmp_path}/mine.py:f")


def test_a_scale_that_the_advantage_would_ignore_is_refused():
    with raising("flags_conflict", naming="--advantage-scale"):
        samples_of([], config_of(advantage=f"{ROOT}/examples/custom_advantage.py:by_rank", advantage_scale="std"))


def test_an_objective_reports_its_own_metrics(tmp_path):
    metrics = "{'own/logprob': logprobs, 'own/up_share': advantages > 0}"
    (tmp_path / "mine.py").write_text(f"def f(logprobs, advantages): return -advantages * logprobs, {metrics}")
    model = random_model("llama")
    expected = sum(plain_logprobs(model, PROMPT, each).sum().item() for each in ANSWERS) / 11
    metrics = learn(learner_of(model, objective=f"{tmp_path}/mine.py:f"), 1, [PostedGroup(**POSTED)])
    assert (metrics["own/logprob"], metrics["own/up_share"]) == pytest.approx((expected, 9 / 11), rel=1e-5)
