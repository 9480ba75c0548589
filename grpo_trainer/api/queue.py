"""The queue of groups. It holds accepted = trained + queued + dropped, and hands out nothing too stale."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable

from grpo_trainer.api.validation import malformed, unfit_for
from grpo_trainer.errors import Refused
from grpo_trainer.wire.rollouts import Group, Registration
from grpo_trainer.wire.weights import WeightVersion

log = logging.getLogger(__name__)

REMEMBERED_IDS = 100_000


class GroupQueue:
    def __init__(self) -> None:
        self.run: Registration | None = None
        self.version: WeightVersion | None = None
        self.step = 0
        self.groups: list[Group] = []
        self.accepted = self.trained = self.estimated = 0
        self.dropped: Counter[str] = Counter()
        self._batches_since_publish = 0
        self._seen_ids: dict[str, None] = {}

    def register(self, run: Registration) -> None:
        """Begin a run. Groups posted before the first run are kept; an earlier run's leftovers are not."""
        if self.run is not None:
            self._drop(lambda _: "earlier_run")
        self.run, self.version, self.step = run, run.weight_version, run.starting_step
        self._batches_since_publish = 0
        for group in self.groups:
            self._stamp(group)
        self._drop(lambda group: "unfit" if unfit_for(run, group) else self._outdated(group))

    def add(self, groups: list[Group]) -> None:
        """Accept all of the groups or none."""
        for group in groups:
            if problem := malformed(group) or (self.run and unfit_for(self.run, group)):
                raise Refused(422, problem)
        for group in groups:
            if self._is_retry(group):
                continue
            self.accepted += 1
            self._stamp(group)
            if reason := self._outdated(group):
                self._count_drop(reason)
            else:
                self.groups.append(group)

    def publish(self, version: WeightVersion) -> None:
        """End a round of steps. The same version again means that they were skipped, and returns their room."""
        self.require_attempt(version.attempt)
        self.version, self._batches_since_publish = version, 0
        self._drop(self._outdated)

    def require_attempt(self, attempt: str) -> None:
        if self.version is None or self.version.attempt != attempt:
            raise Refused(409, "The rollout API now serves another trainer, or was restarted; run one grpo-api a run.")

    def take_batch(self) -> list[Group] | None:
        chosen = self._next_batch()
        if chosen is None:
            return None
        batch = [self.groups[index] for index in chosen]
        for index in reversed(chosen):
            del self.groups[index]
        self.trained += len(batch)
        self.step += 1
        self._batches_since_publish += 1
        return batch

    def has_batch(self) -> bool:
        return self._next_batch() is not None

    @property
    def queued_sequences(self) -> int:
        return sum(len(group.tokens) for group in self.groups)

    def room(self) -> int:
        """How many more sequences, if sampled now, would be trained on before they grow too stale."""
        if self.run is None:
            return 0
        batches = (self.run.max_staleness + 1) * self.run.steps_per_publish
        if self.version is not None:
            batches -= self._batches_since_publish
        if self.run.num_steps > 0:
            batches = min(batches, self.run.num_steps - self.step)
        room = batches * self.run.batch_size - self.queued_sequences
        # Groups of mixed sizes can fill the room and yet not add up to a batch.
        return self.run.batch_size if room <= 0 < batches and not self.has_batch() else max(room, 0)

    def _next_batch(self) -> list[int] | None:
        if self.run is None:
            return None
        return oldest_exact_fill((len(group.tokens) for group in self.groups), self.run.batch_size)

    def _stamp(self, group: Group) -> None:
        if group.weight_version is None and self.version is not None:
            group.weight_version, group.version_estimated = self.version, True
            self.estimated += 1

    def _outdated(self, group: Group) -> str | None:
        if self.run is None or self.version is None or group.weight_version is None:
            return None
        if group.weight_version.attempt != self.version.attempt:
            return "other_attempt"
        return "stale" if self.version.number - group.weight_version.number > self.run.max_staleness else None

    def _drop(self, reason_for: Callable[[Group], str | None]) -> None:
        kept = []
        for group in self.groups:
            if reason := reason_for(group):
                self._count_drop(reason)
            else:
                kept.append(group)
        self.groups = kept

    def _count_drop(self, reason: str) -> None:
        if not self.dropped[reason]:
            log.warning("dropped a group (%s); /status counts any more", reason)
        self.dropped[reason] += 1

    def _is_retry(self, group: Group) -> bool:
        if group.group_id is None:
            return False
        if group.group_id in self._seen_ids:
            return True
        self._seen_ids[group.group_id] = None
        if len(self._seen_ids) > REMEMBERED_IDS:
            del self._seen_ids[next(iter(self._seen_ids))]
        return False


def oldest_exact_fill(sizes: Iterable[int], total: int) -> list[int] | None:
    """The indices of sizes that add up to `total`, reaching no further into the queue than they must."""
    last_added = {0: (-1, 0)}  # For each reachable sum: the index that first reached it, and that index's size.
    for index, size in enumerate(sizes):
        for reached in list(last_added):
            if reached + size <= total:
                last_added.setdefault(reached + size, (index, size))
        if total in last_added:
            chosen = []
            while total:
                index, size = last_added[total]
                chosen.append(index)
                total -= size
            return chosen[::-1]
    return None
