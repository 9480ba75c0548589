"""The durable queue. Through any crash it holds accepted = trained + queued + dropped, and hands out nothing stale."""

import copy
import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple, get_args

import msgspec

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.errors import Refused
from grpo_trainer.rollout_api.replay import Replay
from grpo_trainer.rollout_api.store import Deduplicator, Ledger, Store
from grpo_trainer.wire.atropos import Post, PostedGroup, malformed, read_post, unfit_for
from grpo_trainer.wire.problems import record_indices
from grpo_trainer.wire.rollouts import Registration
from grpo_trainer.wire.weights import WeightVersion

log = logging.getLogger(__name__)


NO_ENV = -1
DropReason = Literal["stale", "other_attempt", "earlier_run", "unfit"]
DROP_REASONS = get_args(DropReason)

Minimums = Callable[[int], Mapping[int, int]]
"""Given a batch's number of fresh episodes: how many must come from each environment."""


class Entry(NamedTuple):
    """A waiting group. Entries sort oldest first: by version, then by arrival."""

    version: int
    id: int
    env_id: int
    size: int


class GroupQueue:
    """Takes groups in, and hands out batches of them until they are acknowledged."""

    def __init__(self, store: Store, options: QueueOptions, seed: int | None = None) -> None:
        self._store = store
        self._options = options
        self._replay = Replay(store, options, random.Random(seed))
        self.deduplicator = Deduplicator(store)

    @property
    def ledger(self) -> Ledger:
        return self._store.ledger

    # Changes

    def register(self, run: Registration) -> None:
        """Begin a run, or resume one. Groups from before the first run are kept; another run's are not."""
        earlier = self.ledger.run
        if run.weight_version is not None and run == earlier:  # A retry.
            return
        resumes = earlier is not None and run.starting_step > 0 and run.checkpoint_dir == earlier.checkpoint_dir
        with self._store.transaction() as ledger:
            ledger.run, ledger.finished, ledger.version = run, False, run.weight_version
            ledger.step = ledger.published_step = run.starting_step
            ledger.data_positions = copy.deepcopy(run.data_positions)
            self._replay.clear()
            self._store.execute("DELETE FROM groups WHERE replayed")
            self._store.execute("UPDATE groups SET step = NULL WHERE step IS NOT NULL")
            if earlier is not None and not resumes:
                self._count_drop("earlier_run", self._store.execute("DELETE FROM groups").rowcount)
                self.deduplicator.clear()  # A script that numbers its groups begins again.
            for (id_,) in self._store.execute("SELECT id FROM groups").fetchall():
                post = read_post(self._body(id_))
                self._store.execute("DELETE FROM groups WHERE id = ?", id_)
                if unfit_for(run, post.group):
                    self._count_drop("unfit")
                else:
                    self._enqueue(post, ledger.version, id_)

    def add(self, posts: list[Post], begun_under: Mapping[int, WeightVersion] | None = None) -> None:
        """Accept all or none. A group without a version gets the current one, unless `begun_under` has its env's."""
        run, limit = self.ledger.run, self._options.max_queued_groups
        for index, (group, _) in enumerate(posts):
            if problem := malformed(group) or (run and unfit_for(run, group)):
                raise Refused(422, f"Group {index}: {problem}" if len(posts) > 1 else problem, code="group_invalid")
        with self._store.transaction() as ledger:
            fresh = self.deduplicator.first_arrivals(posts)
            if fresh and sum(self.waiting().values()) + len(fresh) > limit:
                raise Refused(
                    503, f"The queue is full ({limit} groups)", "wait, or raise --max-queued-groups", code="queue_full"
                )
            ledger.accepted += len(fresh)
            ledger.duplicates += len(posts) - len(fresh)
            for post in fresh:
                self._enqueue(post, (begun_under or {}).get(_env_id(post.group), ledger.version))

    def take(
        self, minimums: Minimums, acknowledged: bool, newest: float = math.inf
    ) -> tuple[list[Entry], list[bytes]] | None:
        """Hand out the next batch: its fresh groups' entries, none above version `newest`, and all of its bodies."""
        run = self.ledger.run
        if run is None:
            return None
        entries = [entry for entry in self._oldest(run.batch_size) if entry.version <= newest]
        for fresh_size in (self.fresh_per_batch(), run.batch_size):  # Replay gives way if the sizes leave it no place.
            if chosen := choose_batch(entries, fresh_size, minimums(fresh_size)):
                break
        else:
            return None
        with self._store.transaction() as ledger:
            replayed = self._replay.take(run.batch_size, mixed_in=fresh_size < run.batch_size)
            ledger.step += 1
            for entry in chosen:
                self._store.execute("UPDATE groups SET step = ? WHERE id = ?", ledger.step, entry.id)
            for size, body in replayed:
                self._insert((None, NO_ENV, size, None, ledger.step, True), body)
            bodies = self.handed_out(ledger.step)
            if acknowledged:
                self._settle(ledger.step, ledger.step)
        return chosen, bodies

    def acknowledge(self, step: int) -> None:
        if step > self.ledger.step:
            raise Refused(409, f"The batch of step {step} has not been handed out.", code="step_not_held")
        with self._store.transaction():
            self._settle(0, step)

    def publish(self, version: WeightVersion) -> None:
        """End a round of steps. The same version again means that they were skipped, and returns their room."""
        self.require_attempt(version.attempt)
        with self._store.transaction() as ledger:
            assert ledger.run is not None and ledger.version is not None
            if version.number < ledger.version.number:
                raise Refused(
                    409,
                    f"Version {ledger.version.number} is already published",
                    "versions only go up",
                    code="version_went_back",
                )
            ledger.version, ledger.published_step = version, ledger.step
            oldest = version.number - ledger.run.max_staleness
            stale = self._store.execute("DELETE FROM groups WHERE step IS NULL AND version < ?", oldest)
            self._count_drop("stale", stale.rowcount)

    def finish(self) -> None:
        with self._store.transaction() as ledger:
            ledger.finished = True
            self._replay.clear()

    # Questions

    def require_attempt(self, attempt: str | None) -> None:
        version = self.ledger.version
        if attempt is not None and (version is None or version.attempt != attempt):
            raise Refused(
                409,
                "The rollout API was reset, or now serves another trainer",
                "give each run its own",
                code="other_trainer",
            )

    def handed_out(self, step: int) -> list[bytes]:
        sql = "SELECT json FROM groups JOIN bodies USING (id) WHERE step = ? ORDER BY id"
        return [body for (body,) in self._store.execute(sql, step)]

    def newest(self) -> bytes | None:
        return self._store.value("SELECT json FROM bodies ORDER BY id DESC LIMIT 1")

    def waiting(self) -> dict[tuple[int, int], int]:
        """How many groups wait, by environment and size."""
        rows = self._store.execute("SELECT env_id, episodes, count FROM waiting WHERE count > 0")
        return {(env_id, size): count for env_id, size, count in rows}

    def waiting_episodes(self, env_id: int | None = None) -> int:
        return sum(size * count for (each, size), count in self.waiting().items() if env_id in (None, each))

    def unacknowledged(self) -> int:
        return self._store.value("SELECT count(*) FROM groups WHERE step IS NOT NULL AND NOT replayed")

    def fresh_per_batch(self) -> int:
        run = self.ledger.run
        return run.batch_size - self._replay.planned_episodes(run.batch_size) if run else 0

    def room(self) -> int:
        """How many fresh episodes the batches ahead need. Replay will fill its part of the later ones."""
        ahead, run = self._batches_ahead(), self.ledger.run
        if ahead == 0 or run is None:
            return 0
        fresh = self.fresh_per_batch()
        return fresh + (ahead - 1) * min(fresh, int(run.batch_size * (1 - self._options.replay_fraction)))

    def _batches_ahead(self) -> int:
        """How many more batches, if sampled now, would be trained on before they grow too stale."""
        ledger, run = self.ledger, self.ledger.run
        if run is None or ledger.finished:
            return 0
        batches = (run.max_staleness + 1) * run.steps_per_publish
        if ledger.version is None:  # Such a trainer's num_steps is only a hint, so it limits nothing.
            return batches
        batches -= ledger.step - ledger.published_step
        return max(min(batches, run.num_steps - ledger.step) if run.num_steps > 0 else batches, 0)

    def lacking(self, offered_sizes: Iterable[int]) -> list[int] | None:
        """Sizes of new groups that would complete a batch: none if there is one already, None if no such groups can."""
        run = self.ledger.run
        if run is None:
            return None
        sizes = [entry.size for entry in self._oldest(run.batch_size)]
        queued = len(sizes)
        sizes += [size for size in sorted(set(offered_sizes)) for _ in range(run.batch_size // size)]
        fills = filter(None, (oldest_exact_fill(sizes, total) for total in (self.fresh_per_batch(), run.batch_size)))
        return min(([sizes[index] for index in fill if index >= queued] for fill in fills), key=len, default=None)

    def _oldest(self, batch_size: int) -> list[Entry]:
        """Of each environment and size, no more groups can matter than would fill a batch alone."""
        sql = (
            "SELECT coalesce(version, 0), id, env_id, episodes FROM groups "
            "WHERE step IS NULL AND env_id = ? AND episodes = ? ORDER BY version, id LIMIT ?"
        )
        kinds = (self._store.execute(sql, env_id, size, batch_size // size) for env_id, size in self.waiting())
        return sorted(Entry(*row) for rows in kinds for row in rows)

    # Inside a transaction

    def _enqueue(self, post: Post, stamp: WeightVersion | None, id_: int | None = None) -> None:
        ledger = self.ledger
        group = msgspec.structs.replace(post.group, replayed=False)
        if group.weight_version is None and stamp is not None:
            group.weight_version, group.version_estimated = stamp, True
            ledger.estimated += 1
        version = group.weight_version if ledger.version else None
        if ledger.run and ledger.version and version:
            if version.attempt != ledger.version.attempt:
                return self._count_drop("other_attempt")
            if ledger.version.number - version.number > ledger.run.max_staleness:
                return self._count_drop("stale")
        if group.draws:
            record_indices(ledger.data_positions, group.env_name or "", group.draws)
        row = (id_, _env_id(group), group.size, version and version.number, None, False)
        self._insert(row, Post(group, post.text).encode())

    def _insert(self, row: tuple[object, ...], body: bytes) -> None:
        id_ = self._store.execute("INSERT INTO groups VALUES (?, ?, ?, ?, ?, ?)", *row).lastrowid
        self._store.execute("INSERT INTO bodies VALUES (?, ?)", id_, body)

    def _settle(self, first_step: int, last_step: int) -> None:
        sql = "SELECT id, step, replayed FROM groups WHERE step BETWEEN ? AND ? ORDER BY id"
        for id_, step, replayed in self._store.execute(sql, first_step, last_step).fetchall():
            if replayed:
                self.ledger.replayed += 1
            else:
                self.ledger.trained += 1
                if self._options.replay_fraction:
                    self._replay.keep(self._body(id_), step)
            self._store.execute("DELETE FROM groups WHERE id = ?", id_)

    def _body(self, id_: int) -> bytes:
        return self._store.value("SELECT json FROM bodies WHERE id = ?", id_)

    def _count_drop(self, reason: DropReason, count: int = 1) -> None:
        dropped = self.ledger.dropped
        if count:
            if reason not in dropped:  # A resume always drops what was sampled before it.
                level = logging.INFO if reason == "other_attempt" else logging.WARNING
                log.log(level, "dropped a group (%s); /status counts any more", reason)
            dropped[reason] = dropped.get(reason, 0) + count


def _env_id(group: PostedGroup) -> int:
    return NO_ENV if group.env_id is None else group.env_id


def choose_batch(entries: list[Entry], total: int, minimums: Mapping[int, int]) -> list[Entry] | None:
    """The oldest groups that fill the batch, with at least `minimums[env_id]` episodes from those environments."""
    owed = Counter(minimums)
    required: list[Entry] = []
    rest: list[Entry] = []
    for entry in entries:
        (required if owed[entry.env_id] > 0 else rest).append(entry)
        owed[entry.env_id] -= entry.size
    if +owed:
        return None
    # If the sizes leave no way to keep the minimums, they give way.
    for taken, pool in ((required, rest), ([], entries)):
        chosen = oldest_exact_fill((entry.size for entry in pool), total - sum(entry.size for entry in taken))
        if chosen is not None:
            return sorted(taken + [pool[index] for index in chosen])
    return None


def oldest_exact_fill(sizes: Iterable[int], total: int) -> list[int] | None:
    """The indices of sizes that add up to `total`, reaching no further into the queue than they must."""
    if total <= 0:
        return [] if total == 0 else None
    seen: list[tuple[int, int]] = []  # Each size, and the sums that were reachable before it, as a set of bits.
    reachable = 1
    for size in sizes:
        seen.append((size, reachable))
        reachable = (reachable | reachable << size) & ((2 << total) - 1)
        if reachable >> total:
            chosen = []
            for index, (size, without) in reversed(list(enumerate(seen))):
                if not without >> total & 1:
                    chosen.append(index)
                    total -= size
            return chosen[::-1]
    return None
