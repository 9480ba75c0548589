"""Paces unmodified Atropos environments, which decide from /status-env alone how much to sample.

With K its max_batches_offpolicy (3 by default), B the batch size, G its group size and Q `queue_size`, such a client:
- cancels all of its rollouts when Q * G >= K * B, or when int(B * (unallocated_fraction + its own minimum)) is -1;
- exits when current_step + Q * G // B passes its total_steps.
We know neither K nor total_steps, so the fraction does the holding, and Q is as full as cannot make it exit early.
"""

from grpo_trainer.api.pacing import Pacing, weight
from grpo_trainer.api.producers import Producer, Producers
from grpo_trainer.api.queue import GroupQueue
from grpo_trainer.wire.rollouts import EnvStatus
from grpo_trainer.wire.weights import WeightVersion

FULL_BATCHES = 3
HOLDS_TO_FLUSH = 2
"""Its second poll shows that it has acted on the answer to the first."""


class StockPacing:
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
        producer.asked = producer.begun_under is None and self._pacing.wanted(producer) > 0
        producer.holds_seen = 0 if producer.asked else producer.holds_seen + 1

        own = self._queue.waiting_sequences(producer.env_id) // settings.group_size
        groups, fraction = own, 1.0
        if not producer.asked:
            groups = max(own, -(-FULL_BATCHES * run.batch_size // settings.group_size))
            fraction = -1.5 / run.batch_size - (settings.min_batch_allocation or 0)
        if ledger.step < run.num_steps:
            groups = min(groups, (run.num_steps - ledger.step) * run.batch_size // settings.group_size)

        alive = self._producers.alive()
        load = {each: weight(each) * max(each.settings.max_token_length, 1) for each in alive}
        largest = max(each.settings.group_size for each in alive)
        return EnvStatus(ledger.step, groups, own, largest, fraction, max(load[producer] / sum(load.values()), 0.01))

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
