"""--prompt-selection informative: what it learns from histories, where they are kept, and what it refuses."""

from collections import Counter
from contextlib import closing
from random import Random
from statistics import fmean

import msgspec
import pytest

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.config.roles import EnvConfig, RunConfig
from grpo_trainer.data.order import problem_at
from grpo_trainer.envs.selection import Selection
from grpo_trainer.envs.task import Task
from grpo_trainer.rollout_api.queue import GroupQueue
from grpo_trainer.rollout_api.store import Store
from grpo_trainer.runs.health import HealthMonitor
from grpo_trainer.wire.episodes import Episode, Group
from grpo_trainer.wire.problems import DataIndices
from grpo_trainer.wire.ties import MOST_PROBLEMS, Outcomes, TieHistory, record_outcomes
from tests.support.environments import Noisy
from tests.support.errors import raising
from tests.support.groups import group, registration
from tests.support.posts import add

COUNT = 300


def task_of(count=COUNT, grader="exact"):
    return Task("sums", Noisy(), range(count), [], {grader: 1.0})


def sampled_by_epoch(ties, epochs):
    """The problems, which are numbers, that each epoch samples. `ties(problem, epoch)` says how a group goes."""
    selection, histories = Selection(task_of()), {}
    sampled = [[] for _ in range(epochs)]
    for index in range(epochs * COUNT):
        selection.follow(histories.get(selection.data, TieHistory()))
        used, problem = DataIndices(7, [index]), problem_at(range(COUNT), 7, index)
        if not selection.passes_over(used):
            sampled[index // COUNT].append(problem)
            selection.note(used, Group([Episode([], 0), Episode([], not ties(problem, index // COUNT))]))
            record_outcomes(histories, used.outcomes)
    return sampled


def test_problems_that_always_tie_are_sampled_seldom_but_each_comes_again():
    first, *later = sampled_by_epoch(lambda problem, _: problem % 5 > 0, epochs=201)
    assert sorted(first) == list(range(COUNT))
    visits = Counter(problem for epoch in later for problem in epoch)
    assert {visits[problem] for problem in range(0, COUNT, 5)} == {200}
    tying = [visits[problem] for problem in range(COUNT) if problem % 5]
    assert min(tying) > 0 and fmean(tying) == pytest.approx(200 / 20, rel=0.1)


def test_a_problem_that_stops_tying_is_taken_back():
    sampled = sampled_by_epoch(lambda problem, epoch: problem % 5 > 0 and epoch < 5, epochs=20)
    assert len(sampled[4]) < 0.3 * COUNT and len(sampled[-1]) == COUNT


def test_ties_by_mere_chance_cost_a_problem_next_to_nothing():
    luck = Random(0).random
    assert sum(map(len, sampled_by_epoch(lambda *_: luck() < 0.3, epochs=10))) > 0.98 * 10 * COUNT


def test_a_tie_that_a_failed_grader_made_is_no_part_of_the_history():
    used = DataIndices(7, [0])
    Selection(task_of()).note(used, Group([Episode([], 0, grader_error="it raised"), Episode([], 0)]))
    assert used.outcomes.tied == {}


def test_other_data_or_another_grader_has_a_history_of_its_own():
    assert len({Selection(each).data for each in (task_of(), task_of(), task_of(5), task_of(grader="math"))}) == 3


def test_the_queue_counts_a_retry_once_keeps_histories_through_a_restart_and_follows_a_new_trainer(tmp_path):
    posted = group(draws=DataIndices(7, [0, 1], outcomes=Outcomes("sums", {0: True, 2: False})))
    with closing(Store(tmp_path)) as store:
        (queue := GroupQueue(store, QueueOptions())).register(registration())
        add(queue, [posted])
        add(queue, [posted])
    with closing(Store(tmp_path)) as store:
        assert store.ledger.tie_histories["sums"].rows == bytes([0b10, 0, 0b11])
        checkpointed = {"sums": TieHistory(bytearray([0b10]))}
        (queue := GroupQueue(store, QueueOptions())).register(registration("b", tie_histories=checkpointed))
        add(queue, [msgspec.structs.replace(posted, group_id="new")])
        assert store.ledger.tie_histories["sums"].rows == bytes([0b100, 0, 0b11])
        assert store.ledger.run.tie_histories["sums"].rows == bytes([0b10])  # Else a retry would be a new run.


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"algorithm": "sft", "data": "chats.jsonl"}, "--algorithm sft"),
        ({"algorithm": "ppo"}, "--algorithm ppo"),
        ({"algorithm": "distill", "teacher": "t"}, "--algorithm distill"),
        ({"group_size": 1, "advantage": "batch"}, "--group-size 1"),
        ({"epochs": 5}, "--epochs"),
    ],
)
def test_it_is_refused_where_it_makes_no_sense(flags, named):
    RunConfig.from_flags(model_name="m", **flags)
    with raising("flags_conflict", naming=named) as raised:
        RunConfig.from_flags(model_name="m", prompt_selection="informative", **flags)
    assert "--prompt-selection" in str(raised.value)


def test_an_environment_refuses_groups_of_one_too_many_problems_and_an_api_without_histories():
    with raising("flags_conflict", naming="--group-size 1"):
        EnvConfig.from_flags(prompt_selection="informative", group_size=1)
    with raising("flags_conflict", naming="250,001 problems"):
        Selection(task_of(MOST_PROBLEMS + 1))
    with raising("flags_conflict", naming="keeps no history"):
        Selection(task_of()).follow(None)


@pytest.mark.parametrize(("groups", "warns"), [(-8, False), (COUNT, True), (COUNT + 1, False)])
def test_a_run_that_ends_within_one_epoch_is_warned(caplog, groups, warns):
    Selection(task_of()).warn_if_idle(groups)
    assert ("ends within the first" in caplog.text) == warns


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_trainer_says_once_what_selected_groups_mean(caplog, algorithm):
    monitor = HealthMonitor(RunConfig.from_flags(model_name="m", algorithm=algorithm))
    for _ in range(2):
        monitor.examine({"train/skipped": None, "reward/tied_share": 0, "reward/biased_share": 1.0}, [], False, False)
    assert caplog.text.count("no measure of progress") == 1
    assert caplog.text.count("learns from ties too") == (algorithm == "ppo")
