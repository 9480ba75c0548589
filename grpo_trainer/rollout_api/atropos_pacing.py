"""Paces unmodified Atropos environments, which decide from /status-env alone how much to sample.

With K its max_batches_offpolicy, B the batch size, G its group size, Q `queue_size`, and
D = int(B * (unallocated_fraction + its own minimum)), such a client:
- keeps K * D // G - Q rollouts running, and cancels any beyond that;
- cancels all of them when Q * G >= K * B, or when D is -1;
- exits when current_step + Q * G // B passes its total_steps.
We know neither K nor total_steps. So D = -1 holds it, beside a Q as full as cannot make it exit early. And D = 0 with
a negative Q makes it run just the rollouts that are wanted: given more, its quickest would always win the room.
"""

from grpo_trainer.rollout_api.pacing import Pacing, weight
from grpo_trainer.rollout_api.producers import Producer, Producers
from grpo_trainer.rollout_api.queue import GroupQueue
from grpo_trainer.wire.limits import LARGEST_NUMBER
from grpo_trainer.wire.rollouts import EnvStatus, Registration
from grpo_trainer.wire.weights import WeightVersion

FULL_BATCHES = 3
PLENTY = 10**6
HOLDS_TO_FLUSH = 2
"""Its second poll shows that it has acted on the answer to the first."""


class AtroposPacing:
    """Paces unmodified Atropos environments, which cannot reserve, through the status that they poll."""

    def __init__(self, queue: GroupQueue, producers: Producers, pacing: Pacing) -> None:
        self._queue = queue
        self._producers = producers
        self._pacing = pacing

    def status(self, producer: Producer) -> EnvStatus:
        ledger, settings = self._queue.ledger, producer.settings
        run = ledger.run
        assert run is not None, "an environment is admitted only after a trainer"
        if producer.holds_seen >= HOLDS_TO_FLUSH:
            producer.begun_under = None
        wanted = 0 if producer.begun_under else self._pacing.wanted(producer)
        producer.asked = wanted > 0
        producer.holds_seen = 0 if wanted else producer.holds_seen + 1

        status = self._plain_status(producer, run)
        minimum, size = settings.min_batch_allocation or 0, settings.group_size
        if not wanted:
            status.queue_size = max(status.queue_size, -(-FULL_BATCHES * run.batch_size // size))
            status.unallocated_fraction = -1.5 / run.batch_size - minimum
        elif ledger.version is not None:
            status.queue_size, status.unallocated_fraction = -wanted, 0.0 - minimum
            if minimum:  # Else it would add rollouts to fill a queue of its own.
                status.self_queue_size = PLENTY
        if ledger.step < run.num_steps:
            status.queue_size = min(status.queue_size, (run.num_steps - ledger.step) * run.batch_size // size)
        return status

    def _plain_status(self, producer: Producer, run: Registration) -> EnvStatus:
        """The figures in Atropos's own sense, which a trainer without versions leaves as they are."""
        settings, alive = producer.settings, self._producers.alive()
        own = self._queue.waiting_episodes(producer.env_id) // settings.group_size
        unallocated = 1 - sum(each.settings.min_batch_allocation or 0 for each in alive)
        one_more = (own + 1.5) * settings.group_size / run.batch_size - (settings.min_batch_allocation or 0)
        fraction = min(max(unallocated, one_more, 0.0), 1.0)  # Never too small for the group that we wait for.
        load = {each: weight(each) * min(max(each.settings.max_token_length, 1), LARGEST_NUMBER) for each in alive}
        largest = max(each.settings.group_size for each in alive)
        share = max(load[producer] / sum(load.values()), 0.01)
        return EnvStatus(self._queue.ledger.step, own, own, largest, fraction, share)

    def version_changed(self, earlier: WeightVersion | None) -> None:
        """A step can be quicker than a poll. Whoever has not cancelled its rollouts yet is held until it has."""
        ledger = self._queue.ledger
        if earlier is None or ledger.run is None or ledger.version in (None, earlier):
            return
        assert ledger.version is not None
        if ledger.run.max_staleness == 0 or ledger.version.attempt != earlier.attempt:
            for producer in self._producers.alive():
                if producer.asked or 0 < producer.holds_seen < HOLDS_TO_FLUSH:
                    producer.begun_under = producer.begun_under or earlier

    def begun_under(self) -> dict[int, WeightVersion]:
        """For each environment that is being flushed, the version that its groups may be as old as."""
        return {each.env_id: each.begun_under for each in self._producers.alive() if each.begun_under}
