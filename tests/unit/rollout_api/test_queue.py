"""The queue and its pacing, under random histories."""

import itertools
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.errors import Refused
from grpo_trainer.rollout_api.atropos_pacing import AtroposPacing
from grpo_trainer.rollout_api.batching import oldest_exact_fill
from grpo_trainer.rollout_api.pacing import Pacing
from grpo_trainer.rollout_api.producers import MOST_ALIVE, PATIENCE_SECONDS, SILENCE_SECONDS, Producers
from grpo_trainer.rollout_api.queue import GroupQueue
from grpo_trainer.rollout_api.store import Store
from grpo_trainer.wire.rollouts import EnvRegistration
from grpo_trainer.wire.weights import WeightVersion
from tests.support.errors import raising
from tests.support.groups import BATCH, decoded, group, registration, sweep, take
from tests.support.posts import add


class Api:
    """The API's parts, on a clock that the test moves."""

    def __init__(self, store, **options):
        self.now = 0.0
        self.queue = GroupQueue(store, QueueOptions(**options), seed=0)
        self.producers = Producers(store, lambda: self.now)
        self.pacing = Pacing(self.queue, self.producers)

    def sample(self, producer, limit=99):
        size, version = producer.settings.group_size, self.queue.ledger.version
        group_ids = self.pacing.reserve(self.producers.heard_from(producer.env_id), limit)
        return [group(size, group_id=each, env_id=producer.env_id, weight_version=version) for each in group_ids]

    def post(self, each):
        add(self.queue, [each])
        self.producers.find(each.env_id).reserved.discard(each.group_id)

    def take(self, acknowledged):
        sweep(self.queue)
        step = self.pacing.take(acknowledged)
        batch = step and decoded(self.queue.handed_out(step))
        sweep(self.queue)
        return batch

    def run_steps(self, producers, steps):
        """Sequences by environment, for each step."""
        batches = []
        for _ in range(steps):
            for each in [each for producer in producers for each in self.sample(producer)]:
                self.post(each)
            batches.append(Counter(each.env_id for each in self.take(True) for _ in each.tokens))
            self.queue.publish(self.queue.ledger.version.next())
        return batches


class Run(RuleBasedStateMachine):
    """A trainer and producers that keep to the protocol, at any relative speed. Any of them, or the API, may crash."""

    before_this_run = 0

    @initialize(staleness=st.integers(0, 2), per_publish=st.integers(1, 3), replay=st.sampled_from([0, 0.4]))
    def begin(self, staleness, per_publish, replay):
        self.folder, self.replay = Path(tempfile.mkdtemp()), replay
        self.settings_ = {"max_staleness": staleness, "steps_per_publish": per_publish}
        self.open()
        self.api.queue.register(registration("0", **self.settings_))
        self.in_flight, self.posted, self.trained, self.round, self.attempts = [], [], [], {}, 0

    def open(self):
        self.store = Store(self.folder)
        self.store.execute("PRAGMA synchronous = OFF")
        self.api = Api(self.store, replay_fraction=self.replay)

    def teardown(self):
        if hasattr(self, "store"):
            self.store.close()
            shutil.rmtree(self.folder)

    @rule(size=st.sampled_from([2, 3, 4, 6, 12]), limit=st.integers(0, 9), minimum=st.sampled_from([None, 0.3, 1]))
    def a_producer_reserves(self, size, limit, minimum):
        producer = self.api.producers.register(EnvRegistration(size, min_batch_allocation=minimum))
        self.in_flight += self.api.sample(producer, limit)

    @precondition(lambda self: self.in_flight)
    @rule(pick=st.integers(0, 99))
    def post(self, pick):
        self.posted.append(self.in_flight.pop(pick % len(self.in_flight)))
        self.api.post(self.posted[-1])

    @precondition(lambda self: self.posted[self.before_this_run :])
    @rule(pick=st.integers(0, 99))
    def a_post_is_retried(self, pick):
        this_run = self.posted[self.before_this_run :]
        self.api.post(this_run[pick % len(this_run)])

    @rule()
    def some_spent_groups_are_deleted(self):
        self.api.queue.sweep()

    @rule()
    def producers_die(self):
        self.api.now += SILENCE_SECONDS
        self.in_flight.clear()

    @rule()
    def the_api_restarts(self):
        self.store.close()
        self.open()

    @rule(resumes=st.booleans())
    def the_trainer_restarts(self, resumes):
        self.attempts += 1
        self.before_this_run = self.before_this_run if resumes else len(self.posted)
        self.api.queue.register(registration(str(self.attempts), starting_step=5 * resumes, **self.settings_))
        self.round = {}

    @rule(skipped=st.booleans())
    def train(self, skipped):
        if (batch := self.api.take(acknowledged=False)) is None:
            return
        ledger = self.api.queue.ledger
        assert sum(len(each.tokens) for each in batch) == BATCH
        for each in batch:
            assert each.weight_version.attempt == ledger.version.attempt
            if each.replayed:
                assert each.group_id in self.trained
            else:
                assert ledger.version.number - each.weight_version.number <= self.settings_["max_staleness"]
        self.round[ledger.step] = batch
        if len(self.round) == self.settings_["steps_per_publish"]:
            self.api.queue.acknowledge(ledger.step)
            self.api.queue.publish(ledger.version if skipped else ledger.version.next())
            self.trained += [each.group_id for batch in self.round.values() for each in batch if not each.replayed]
            self.round = {}

    @rule(size=st.sampled_from([2, 3, 4]))
    def one_live_producer_is_enough_for_the_next_step(self, size):
        self.producers_die()
        step, producer = self.api.queue.ledger.step, self.api.producers.register(EnvRegistration(size))
        for _ in range(BATCH):
            self.in_flight += self.api.sample(producer)
            while self.in_flight:
                self.post(0)
            self.train(skipped=False)
            if self.api.queue.ledger.step > step:
                return
        raise AssertionError("the run has stalled")

    @invariant()
    def groups_are_conserved(self):
        ledger, queue = self.api.queue.ledger, self.api.queue
        unspent = "NOT replayed AND coalesce(step, 1) > 0"
        stored = self.store.value(f"SELECT count(*) FROM groups JOIN bodies USING (id) WHERE {unspent}")
        assert stored == sum(queue.waiting().values()) + queue.unacknowledged()
        assert len(self.posted) == ledger.accepted == ledger.trained + stored + sum(ledger.dropped.values())
        assert len(set(self.trained)) == len(self.trained) == ledger.trained

    @invariant()
    def a_batch_that_is_not_acknowledged_can_be_had_again(self):
        assert all(decoded(self.api.queue.handed_out(step)) == batch for step, batch in self.round.items())


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=150)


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
    ("staleness", "per_publish", "batches"), [(0, 1, 1), (1, 1, 2), (0, 3, 3), (1, 3, 6), (9, 9, 20)]
)
def test_producers_run_staleness_plus_one_rounds_ahead_but_not_past_the_end(store, staleness, per_publish, batches):
    api = Api(store)
    api.queue.register(registration(max_staleness=staleness, steps_per_publish=per_publish, num_steps=20))
    assert len(api.sample(api.producers.register(EnvRegistration(4)))) == batches * BATCH // 4


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize(
    ("first", "second", "share"),
    [
        ({"weight": 1}, {"weight": 3}, 0.25),
        ({"weight": 1, "group_size": 6}, {"weight": 3}, 0.25),
        ({"weight": -1}, {"weight": 1}, 0.5),
        ({"weight": 1, "min_batch_allocation": 0.5}, {"weight": 9}, 0.5),
        ({"weight": 3, "min_batch_allocation": 0.1}, {"weight": 1}, 0.75),
    ],
)
def test_environments_get_their_shares_and_every_batch_its_minimums(store, staleness, first, second, share):
    api = Api(store)
    api.queue.register(registration(max_staleness=staleness))
    producers = [api.producers.register(EnvRegistration(**{"group_size": 2} | each)) for each in (first, second)]
    batches = api.run_steps(producers, 40)
    assert sum(each[0] for each in batches) / (40 * BATCH) == pytest.approx(share, abs=0.03)
    assert min(each[0] for each in batches) >= first.get("min_batch_allocation", 0) * BATCH


def test_a_dead_environment_gives_up_its_share_and_comes_back_without_a_backlog(store):
    api = Api(store)
    api.queue.register(registration(max_staleness=0))
    first, second = (api.producers.register(EnvRegistration(2, min_batch_allocation=each)) for each in (0.3, None))
    for each in api.sample(second):
        api.post(each)
    assert api.take(True) is None

    api.now += SILENCE_SECONDS
    assert api.run_steps([second], 10) == [{1: BATCH}] * 10
    assert api.run_steps([first, second], 3) == [{0: 6, 1: 6}] * 3


def test_an_environment_that_polls_but_never_posts_is_not_waited_for_for_ever(store):
    api = Api(store)
    api.queue.register(registration(max_staleness=0))
    idle, busy = (api.producers.register(EnvRegistration(2)) for _ in range(2))
    stock = AtroposPacing(api.queue, api.producers, api.pacing)
    while api.now <= PATIENCE_SECONDS:
        assert api.pacing.wanted(api.producers.heard_from(busy.env_id)) == 3
        stock.status(api.producers.heard_from(idle.env_id))
        api.now += 10
    assert api.run_steps([busy], 1) == [{1: BATCH}]


def test_a_new_run_takes_nothing_from_an_earlier_one(store):
    queue = Api(store).queue
    queue.register(registration("first"))
    add(queue, [group(), group(weight_version=WeightVersion("first", 0))])
    queue.register(registration("second"))
    add(queue, [group(weight_version=WeightVersion("first", 0))])
    assert (queue.waiting(), queue.ledger.dropped) == ({}, {"earlier_run": 2, "other_attempt": 1})


@pytest.mark.parametrize(("folder", "kept"), [("run", ["b", "c"]), ("other", [])])
def test_a_resumed_run_gets_back_the_batch_that_it_never_trained_on(store, folder, kept):
    queue = Api(store).queue
    queue.register(registration(None, checkpoint_dir="run"))
    add(queue, [group(BATCH, group_id=name) for name in "abc"])
    take(queue), take(queue, acknowledged=False)
    queue.register(registration(None, checkpoint_dir=folder, starting_step=1))
    assert [batch[0].group_id for batch in iter(lambda: take(queue), None)] == kept


def test_a_resume_under_a_new_attempt_drops_the_old_ones_groups_and_brings_back_none_that_was_trained_on(store):
    queue = Api(store, replay_fraction=0.5).queue
    queue.register(registration("first"))
    add(queue, [group(BATCH) for _ in range(3)])
    queue.take(lambda _: {}, acknowledged=True), queue.take(lambda _: {}, acknowledged=False)  # Nothing is swept.
    queue.register(registration("second", starting_step=1))
    assert (queue.ledger.trained, queue.ledger.dropped, queue.waiting()) == (1, {"other_attempt": 2}, {})
    sweep(queue)
    assert [store.value(f"SELECT count(*) FROM {table}") for table in ("bodies", "replay")] == [0, 0]


def test_one_sweep_deletes_only_a_few_megabytes(store):
    queue = Api(store).queue
    queue.register(registration())
    add(queue, [group(2, images="x" * 2**20) for _ in range(6)])
    queue.take(lambda _: {}, acknowledged=True)
    assert [store.value("SELECT count(*) FROM bodies") for _ in iter(queue.sweep, False)] == [4, 2, 0]


def test_environments_beyond_the_limit_are_refused_until_others_have_gone(store):
    api = Api(store)
    for _ in range(MOST_ALIVE):
        api.producers.register(EnvRegistration(2))
    with raising("too_many_environments", Refused):
        api.producers.register(EnvRegistration(2))
    api.now += SILENCE_SECONDS
    assert api.producers.register(EnvRegistration(2)).name == "env_0"


def test_a_trainer_without_versions_loses_nothing_to_staleness(store):
    queue = Api(store).queue
    queue.register(registration(attempt=None, max_staleness=0))
    add(queue, [group(BATCH, weight_version=WeightVersion("any", 0), env_id=index) for index in range(5)])
    assert [take(queue)[0].env_id for _ in range(5)] == [0, 1, 2, 3, 4]


def test_a_post_without_an_id_is_a_retry_only_for_a_while(store, monkeypatch):
    queue, now = Api(store).queue, [0.0]
    monkeypatch.setattr("time.time", lambda: now[0])
    for now[0], accepted in ((0, 2), (5, 2), (60, 4)):
        add(queue, [group(group_id=None)] * 2)
        assert queue.ledger.accepted == accepted


def test_a_full_queue_refuses_a_post_whole_and_takes_it_later(store):
    queue = Api(store, max_queued_groups=3).queue
    queue.register(registration())
    add(queue, [group(6), group(6)])
    late = [group(6), group(6)]
    with raising("queue_full", Refused) as refusal:
        add(queue, late)
    assert (refusal.value.status, queue.ledger.accepted) == (503, 2)
    take(queue)
    add(queue, late)
    assert [each.group_id for each in take(queue)] == [each.group_id for each in late]


@pytest.mark.parametrize(("staleness", "per_publish"), [(1, 1), (2, 1), (1, 3)])
def test_slow_groups_are_not_overtaken_until_they_are_stale(store, staleness, per_publish):
    """Else a run would silently learn from its short answers alone."""
    api, rng, sampling, slow = Api(store), random.Random(0), [], 0
    api.queue.register(registration(max_staleness=staleness, steps_per_publish=per_publish))
    producer = api.producers.register(EnvRegistration(2))
    for tick in range(1500):
        sampling += [(tick + (40 if rng.random() < 0.25 else 1), each) for each in api.sample(producer)]
        for due, each in sampling:
            if due == tick:
                api.post(each)
        slow += sum(due == tick + 40 for due, _ in sampling)
        if api.take(True) and api.queue.ledger.step % per_publish == 0:
            api.queue.publish(api.queue.ledger.version.next())
    assert slow > 50 and api.queue.ledger.step > 50
    assert api.queue.ledger.dropped == {}


def test_an_id_is_a_retry_only_within_one_environment_and_one_run(store):
    queue = Api(store).queue
    for accepted in (2, 4):
        queue.register(registration(None))
        add(queue, [group(group_id="0", env_id=env_id) for env_id in (0, 1, 1)])
        assert queue.ledger.accepted == accepted


def test_sizes_that_fill_a_batch_only_together_do_not_stall(store):
    api = Api(store)
    api.queue.register(registration(batch_size=23, max_staleness=0))
    producers = [api.producers.register(EnvRegistration(size)) for size in (6, 7, 10)]
    for _ in range(200):
        for each in [each for producer in producers for each in api.sample(producer)]:
            api.post(each)
        if api.take(True):
            api.queue.publish(api.queue.ledger.version.next())
    assert api.queue.ledger.step >= 60


def test_with_replay_no_fresh_group_is_sampled_in_vain(store):
    api = Api(store, replay_fraction=0.5)
    api.queue.register(registration(max_staleness=2))
    api.run_steps([api.producers.register(EnvRegistration(2))], 10)
    assert (api.queue.ledger.replayed, api.queue.ledger.dropped) == (27, {})
