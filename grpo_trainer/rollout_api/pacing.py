"""Divides the queue's room between the environments, by their weights and minimum shares."""

import math
import re
import uuid
from collections import Counter

from grpo_trainer.rollout_api.batching import Entry
from grpo_trainer.rollout_api.producers import Producer, Producers
from grpo_trainer.rollout_api.queue import GroupQueue

SMALLEST_WEIGHT = 0.01


def shares(producers: list[Producer]) -> dict[Producer, float]:
    """Each one's fraction of the episodes: in proportion to weight, but never under its minimum."""
    weights = {each: weight(each) for each in producers}
    fixed: dict[Producer, float] = {}
    while weights:
        per_weight = max(1 - sum(fixed.values()), SMALLEST_WEIGHT) / sum(weights.values())
        short = [each for each in weights if weights[each] * per_weight < (each.settings.min_batch_allocation or 0)]
        if not short:
            fixed |= {each: value * per_weight for each, value in weights.items()}
            break
        for each in short:
            fixed[each] = each.settings.min_batch_allocation or 0
            del weights[each]
    total = sum(fixed.values())
    return {each: share / total for each, share in fixed.items()}


def weight(producer: Producer) -> float:
    given = producer.settings.weight
    return 1.0 if given < 0 else max(given, SMALLEST_WEIGHT)  # Atropos documents -1 as "no preference".


class Pacing:
    """Decides which environment samples the next group, and which groups make a batch."""

    def __init__(self, queue: GroupQueue, producers: Producers) -> None:
        self._queue = queue
        self._producers = producers

    def minimums(self, fresh_size: int) -> dict[int, int]:
        """The episodes that each batch must take from an environment, in whole groups, as far as they fit."""
        claims = {each: share for each in self._producers.active() if (share := each.settings.min_batch_allocation)}
        scale, left, owed = max(sum(claims.values()), 1), fresh_size, {}
        for producer, share in claims.items():
            size = producer.settings.group_size
            owed[producer.env_id] = min(math.ceil(share / scale * fresh_size / size - 1e-9), left // size) * size
            left -= owed[producer.env_id]
        return owed

    def wanted(self, producer: Producer) -> int:
        """How many more groups it should begin now."""
        queue, room = self._queue, self._queue.room()
        if room == 0:
            return 0
        rivals = shares(list(dict.fromkeys([*self._producers.active(), producer])))
        reserved = {each: len(each.reserved) * each.settings.group_size for each in rivals}
        held = {each: queue.waiting_episodes(each.env_id) + reserved[each] for each in rivals}
        free = room - queue.waiting_episodes() - sum(reserved.values())
        owed = self.minimums(queue.fresh_per_batch())

        granted: Counter[Producer] = Counter()
        while (lacking := [each for each in rivals if held[each] < owed.get(each.env_id, 0)]) or free > 0:
            # Measured to the middle of the next group, so that neither large nor small groups are favoured.
            chosen = min(
                lacking or rivals,
                key=lambda each: each.served + (held[each] + each.settings.group_size / 2) / rivals[each],
            )
            granted[chosen] += 1
            held[chosen] += chosen.settings.group_size
            free -= chosen.settings.group_size

        # Groups of mixed sizes can fill the room and yet not add up to a batch.
        if not granted and not any(reserved.values()):
            sizes = queue.lacking(each.settings.group_size for each in rivals) or []
            return sizes.count(producer.settings.group_size)
        return granted[producer]

    def reserve(self, producer: Producer, limit: int) -> list[str]:
        """An id begins with the version that it was granted under, so that this outlives a restart."""
        version = self._queue.ledger.version
        prefix = f"{version.number}-" if version else ""
        group_ids = [prefix + uuid.uuid4().hex for _ in range(min(limit, self.wanted(producer)))]
        producer.reserved.update(group_ids)
        return group_ids

    def take(self, acknowledged: bool) -> int | None:
        """Make the next batch, and return its step.

        No group overtakes an older one that is still being sampled: that one would grow stale, and a run would learn
        from its short answers alone.
        """
        reserved = (group_id for producer in self._producers.alive() for group_id in producer.reserved)
        granted_under = [int(match[1]) for each in reserved if (match := re.match(r"([0-9]{1,15})-", each))]
        taken = self._queue.take(self.minimums, acknowledged, newest=min(granted_under, default=math.inf))
        if taken is None:
            return None
        self._charge(taken)
        return self._queue.ledger.step

    def _charge(self, batch: list[Entry]) -> None:
        """Only what is trained on counts, so a dropped group costs its environment nothing."""
        by_id = {each.env_id: (each, share) for each, share in shares(self._producers.active()).items()}
        for entry in batch:
            if entry.env_id in by_id:
                producer, share = by_id[entry.env_id]
                producer.served += entry.size / share
