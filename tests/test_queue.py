"""The queue and its pacing, under random histories."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from grpo_trainer.api.producers import SILENCE_SECONDS, Producers
from grpo_trainer.api.queue import GroupQueue, oldest_exact_fill
from grpo_trainer.wire.rollouts import EnvRegistration, Group, Registration
from grpo_trainer.wire.weights import WeightVersion

BATCH = 12


def group(size=4, **fields):
    return Group([[1, 2]] * size, [[-100, 2]] * size, [0.0] * size, **fields)


def registration(attempt="a", **fields):
    return Registration(
        batch_size=BATCH, max_token_len=8, weight_version=attempt and WeightVersion(attempt, 0), **fields
    )


class Run(RuleBasedStateMachine):
    """A trainer and producers that keep to the protocol, at any relative speed. Producers may die."""

    @initialize(staleness=st.integers(0, 2), per_publish=st.integers(1, 3))
    def begin(self, staleness, per_publish):
        self.now, self.staleness, self.per_publish = 0.0, staleness, per_publish
        self.queue, self.producers = GroupQueue(), Producers(lambda: self.now)
        self.queue.register(registration(max_staleness=staleness, steps_per_publish=per_publish))
        self.in_flight, self.posted, self.trained, self.taken = [], [], [], 0

    @rule(size=st.sampled_from([2, 3, 4, 6, 12]), limit=st.integers(0, 9))
    def reserve(self, size, limit):
        producer = self.producers.register(EnvRegistration(size))
        for group_id in self.producers.reserve(producer, self.queue.room(), limit):
            self.in_flight.append(group(size, group_id=group_id, weight_version=self.queue.version))

    @precondition(lambda self: self.in_flight)
    @rule(pick=st.integers(0, 99), times=st.integers(1, 2))
    def post(self, pick, times):
        finished = self.in_flight.pop(pick % len(self.in_flight))
        self.queue.add([finished] * times)
        self.producers.release(finished.group_id)
        self.posted.append(finished.group_id)

    @rule()
    def producers_die(self):
        self.now += SILENCE_SECONDS
        self.in_flight.clear()

    @rule(skipped=st.booleans())
    def train(self, skipped):
        if (batch := self.queue.take_batch()) is None:
            return
        assert sum(len(each.tokens) for each in batch) == BATCH
        assert all(self.queue.version.number - each.weight_version.number <= self.staleness for each in batch)
        self.trained += [each.group_id for each in batch]
        self.taken += 1
        if self.taken % self.per_publish == 0:
            self.queue.publish(self.queue.version if skipped else self.queue.version.next())

    @rule(size=st.sampled_from([2, 3, 4]))
    def one_live_producer_is_enough_for_the_next_step(self, size):
        taken = self.taken
        for _ in range(5):
            self.reserve(size, limit=99)
            while self.in_flight:
                self.post(0, 1)
            self.train(skipped=False)
            if self.taken > taken:
                return
        raise AssertionError("the run has stalled")

    @invariant()
    def groups_are_conserved(self):
        queue = self.queue
        assert len(self.posted) == queue.accepted == queue.trained + len(queue.groups) + queue.dropped.total()
        assert len(set(self.trained)) == len(self.trained) == queue.trained


TestRun = Run.TestCase


@given(st.lists(st.integers(1, 8), max_size=9), st.integers(1, 20))
def test_a_batch_is_found_whenever_one_exists_as_early_as_possible(sizes, total):
    subsets = (each for count in range(1, 10) for each in itertools.combinations(range(len(sizes)), count))
    exact = [each for each in subsets if sum(sizes[index] for index in each) == total]
    chosen = oldest_exact_fill(sizes, total)
    if exact:
        assert tuple(chosen) in exact and chosen[-1] == min(each[-1] for each in exact)
    else:
        assert chosen is None


@pytest.mark.parametrize(
    ("staleness", "per_publish", "batches"), [(0, 1, 1), (1, 1, 2), (0, 3, 3), (1, 3, 6), (9, 9, 50)]
)
def test_producers_may_run_ahead_by_staleness_plus_one_rounds_but_not_past_the_end(staleness, per_publish, batches):
    queue = GroupQueue()
    queue.register(registration(max_staleness=staleness, steps_per_publish=per_publish, num_steps=50))
    assert queue.room() == batches * BATCH


def test_a_new_run_takes_nothing_from_an_earlier_one():
    queue = GroupQueue()
    queue.register(registration("first"))
    queue.add([group(), group(weight_version=WeightVersion("first", 0))])
    queue.register(registration("second"))
    queue.add([group(weight_version=WeightVersion("first", 0))])
    assert (queue.groups, queue.dropped) == ([], {"earlier_run": 2, "other_attempt": 1})


def test_a_trainer_without_versions_loses_nothing_to_staleness():
    queue = GroupQueue()
    queue.register(registration(attempt=None, max_staleness=0))
    queue.add([group(BATCH, weight_version=WeightVersion("any", 0), env_id=index) for index in range(5)])
    assert [queue.take_batch()[0].env_id for _ in range(5)] == [0, 1, 2, 3, 4]
    assert queue.room() == BATCH
