"""The durable queue. Through any crash it holds accepted = trained + queued + dropped, and hands out nothing stale."""

import copy
import logging
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, get_args

import msgspec

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.rollout_api.batching import Entry, choose_batch, oldest_exact_fill
from grpo_trainer.rollout_api.media import Media
from grpo_trainer.rollout_api.replay import Replay
from grpo_trainer.rollout_api.store import Deduplicator, Ledger, Store
from grpo_trainer.wire.atropos import Post, PostedGroup, read_post
from grpo_trainer.wire.posted_checks import malformed, unfit_for
from grpo_trainer.wire.posted_images import has_images
from grpo_trainer.wire.problems import record_indices
from grpo_trainer.wire.rollouts import Registration
from grpo_trainer.wire.ties import record_outcomes
from grpo_trainer.wire.weights import WeightVersion

log = logging.getLogger(__name__)


NO_ENV = -1
SWEEP_BYTES = 2 * 2**20
SWEEP_GROUPS = 256
DropReason = Literal["stale", "other_attempt", "earlier_run", "unfit"]
DROP_REASONS = get_args(DropReason)

Minimums = Callable[[int], Mapping[int, int]]
"""Given a batch's number of fresh episodes: how many must come from each environment."""


class GroupQueue:
    """Takes groups in, and hands out batches of them until they are acknowledged.

    Deleting a large batch takes seconds. So a group that is trained on or dropped is only counted and marked as
    spent, and `sweep` deletes it later.
    """

    def __init__(self, store: Store, options: QueueOptions, seed: int | None = None) -> None:
        self._store = store
        self._options = options
        self._replay = Replay(store, options, random.Random(seed))
        self.deduplicator, self.media = Deduplicator(store), Media(store)
        self._steps_being_sent: list[int] = []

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
            old, new = ledger.version, run.weight_version
            ledger.run, ledger.finished, ledger.version = run, False, new
            ledger.step = ledger.published_step = run.starting_step
            ledger.data_positions = copy.deepcopy(run.data_positions)
            ledger.tie_histories = copy.deepcopy(run.tie_histories)
            self._replay.clear()
            self._store.execute("UPDATE groups SET step = 0 WHERE replayed OR step < 0")
            self._store.execute("UPDATE groups SET step = NULL WHERE step > 0")
            if earlier is not None and not resumes:
                self._drop_waiting("earlier_run")
                self.deduplicator.clear()  # A script that numbers its groups begins again.
            elif old and new and old.attempt != new.attempt:  # Every group has the old one, so none need be read.
                self._drop_waiting("other_attempt")
            for (id_,) in self._store.execute("SELECT id FROM groups WHERE step IS NULL").fetchall():
                post = read_post(self._body(id_))
                self._store.execute("DELETE FROM groups WHERE id = ?", id_)
                if unfit_for(run, post.group):
                    self._count_drop("unfit")
                    continue
                try:
                    self._enqueue(post, ledger.version, id_)
                except (UserError, Refused):  # Its images were not read when it came, as no trainer was known.
                    self._count_drop("unfit")
            self.media.remove_unused()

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
                try:
                    self._enqueue(post, (begun_under or {}).get(_env_id(post.group), ledger.version))
                except UserError as error:
                    raise Refused(
                        422, f"The group is refused, as {error.cause}", error.remedy, code=error.code
                    ) from None

    def take(self, minimums: Minimums, acknowledged: bool, newest: float = math.inf) -> list[Entry] | None:
        """Make the next step's batch. Returns its fresh groups' entries, of which none is above version `newest`."""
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
            for size, body, images in replayed:
                self._insert((None, NO_ENV, size, None, ledger.step, True), body, images)
            if acknowledged:
                self._settle(ledger.step, ledger.step)
        return chosen

    def acknowledge(self, step: int) -> None:
        if step > self.ledger.step:
            raise Refused(409, f"The batch of step {step} has not been handed out.", code="step_not_held")
        with self._store.transaction():
            self._settle(1, step)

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
            self._drop_waiting("stale", "version < ?", version.number - ledger.run.max_staleness)

    def finish(self) -> None:
        with self._store.transaction() as ledger:
            ledger.finished = True
            self._replay.clear()
            self.media.remove_unused()

    def sweep(self) -> bool:
        """Delete a few megabytes of spent groups, and offer the trained ones to replay. False if none is left."""
        spared = ", ".join(str(-step) for step in self._steps_being_sent)
        # SQLite fills a gap with the file's last pages, so a step's last groups go first, and are not moved in vain.
        sql = f"SELECT id, step, replayed FROM groups WHERE step <= 0 AND step NOT IN ({spared})"
        if not (spent := self._store.execute(f"{sql} ORDER BY step DESC, id DESC LIMIT ?", SWEEP_GROUPS).fetchall()):
            return False
        with self._store.transaction():
            swept_bytes = 0
            for id_, step, replayed in spent:
                swept_bytes += self._store.value("SELECT length(json) FROM bodies WHERE id = ?", id_)
                body = self._body(id_) if step < 0 and not replayed and self._options.replay_fraction else None
                if body:
                    self._replay.keep(body, -step, self.media.used_by("queued", id_))
                self._store.execute("DELETE FROM groups WHERE id = ?", id_)
                if swept_bytes >= SWEEP_BYTES:
                    break
            self.media.remove_unused()
        self._store.shrink()
        return True

    @contextmanager
    def sending(self, step: int) -> Iterator[None]:
        """Keep a step's groups from being swept, while a client reads them."""
        self._steps_being_sent.append(step)
        try:
            yield
        finally:
            self._steps_being_sent.remove(step)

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

    def holds(self, step: int) -> bool:
        """True if this step's batch has been handed out, and is not yet acknowledged."""
        return step > 0 and bool(self._store.value("SELECT 1 FROM groups WHERE step = ? LIMIT 1", step))

    def handed_out(self, step: int, start: int = 0) -> Iterator[bytes]:
        """The JSON of a step's groups, from the one at `start`. Each is read only when it is wanted."""
        sql = "SELECT id FROM groups WHERE step IN (?, ?) ORDER BY id LIMIT -1 OFFSET ?"
        for (id_,) in self._store.execute(sql, step, -step, start).fetchall():
            body = self._store.value(
                "SELECT json FROM groups JOIN bodies USING (id) WHERE id = ? AND abs(step) = ?", id_, step
            )
            if body is None:
                raise Refused(409, "The rollout API was reset, or now serves another trainer.", code="other_trainer")
            yield body

    def preview(self, start: int) -> Iterator[bytes]:
        """The JSON of the waiting groups in order of arrival, from the one at `start`, as far as a batch has room."""
        room = self.fresh_per_batch()
        sql = "SELECT id, episodes FROM groups WHERE step IS NULL ORDER BY id LIMIT ?"
        for index, (id_, size) in enumerate(self._store.execute(sql, room).fetchall()):
            if (room := room - size) < 0:
                return
            if index >= start:
                yield self._body(id_)

    def newest(self) -> bytes | None:
        sql = "SELECT json FROM groups JOIN bodies USING (id) WHERE step IS NULL OR step > 0 ORDER BY id DESC LIMIT 1"
        return self._store.value(sql)

    def waiting(self) -> dict[tuple[int, int], int]:
        """How many groups wait, by environment and size."""
        rows = self._store.execute("SELECT env_id, episodes, count FROM waiting WHERE count > 0")
        return {(env_id, size): count for env_id, size, count in rows}

    def waiting_episodes(self, env_id: int | None = None) -> int:
        return sum(size * count for (each, size), count in self.waiting().items() if env_id in (None, each))

    def unacknowledged(self) -> int:
        return self._store.value("SELECT count(*) FROM groups WHERE step > 0 AND NOT replayed")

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
        takes_images = ledger.run and ledger.run.takes_images and has_images(group.images)
        images = self.media.take_from(group, is_stored=id_ is not None) if takes_images else []
        if group.draws:
            record_indices(ledger.data_positions, group.env_name or "", group.draws)
            record_outcomes(ledger.tie_histories, group.draws.outcomes)
        row = (id_, _env_id(group), group.size, version and version.number, None, False)
        self._insert(row, Post(group, post.text).encode(), images)

    def _insert(self, row: tuple[object, ...], body: bytes, images: list[str]) -> None:
        id_ = self._store.execute("INSERT INTO groups VALUES (?, ?, ?, ?, ?, ?)", *row).lastrowid
        self._store.execute("INSERT INTO bodies VALUES (?, ?)", id_, body)
        self.media.use(images, group_id=id_)

    def _settle(self, first_step: int, last_step: int) -> None:
        sql = "SELECT count(*) FROM groups WHERE step BETWEEN ? AND ? AND replayed = ?"
        self.ledger.trained += self._store.value(sql, first_step, last_step, False)
        self.ledger.replayed += self._store.value(sql, first_step, last_step, True)
        self._store.execute("UPDATE groups SET step = -step WHERE step BETWEEN ? AND ?", first_step, last_step)

    def _drop_waiting(self, reason: DropReason, condition: str = "1", *values: int) -> None:
        dropped = self._store.execute(f"UPDATE groups SET step = 0 WHERE step IS NULL AND {condition}", *values)
        self._count_drop(reason, dropped.rowcount)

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
