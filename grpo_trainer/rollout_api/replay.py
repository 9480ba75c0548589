"""Prioritised replay: a bounded store of groups that have been trained on."""

import logging
import random
from statistics import fmean

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.rollout_api.media import Media
from grpo_trainer.rollout_api.store import Store
from grpo_trainer.wire.atropos import mean_absolute_advantage, read_post

log = logging.getLogger(__name__)

PRIORITY_FLOOR = 1e-6


class Replay:
    """Its methods run inside the queue's transactions."""

    def __init__(self, store: Store, options: QueueOptions, rng: random.Random) -> None:
        self._store, self._media = store, Media(store)
        self._options = options
        self._rng = rng
        self._plan: dict[int, int] | None = None
        self._has_warned = False

    def keep(self, body: bytes, step: int, images: list[str]) -> None:
        post = read_post(body)
        group = post.group
        advantage = mean_absolute_advantage(group)
        if advantage == 0:
            if group.size == 1 and not self._has_warned:
                log.warning("replay keeps groups whose rewards differ, so --replay-fraction passes over groups of one")
                self._has_warned = True
            return
        group.replayed = True
        values = (step, group.size, fmean(group.rewards), advantage, post.encode())
        added = self._store.execute("INSERT INTO replay VALUES (NULL, ?, ?, ?, ?, ?)", *values).lastrowid or 0
        self._media.use(images, replay_id=added)
        self._store.execute("DELETE FROM replay WHERE id <= ?", added - self._options.replay_capacity)
        self._plan = None

    def planned_episodes(self, batch_size: int) -> int:
        return sum(self._planned(batch_size).values())

    def take(self, batch_size: int, mixed_in: bool) -> list[tuple[int, bytes, list[str]]]:
        """The planned groups' sizes, bodies and images, for the batch that is being handed out."""
        plan, ledger = self._planned(batch_size) if mixed_in else {}, self._store.ledger
        taken = [
            (size, self._store.value("SELECT json FROM replay WHERE id = ?", id_), self._media.used_by("replay", id_))
            for id_, size in plan.items()
        ]
        # Less than one group is carried over, so a store that was empty causes no burst later.
        largest = self._store.value("SELECT max(episodes) FROM replay") or 0
        ledger.replay_credit = min(self._due(batch_size) - sum(plan.values()), max(largest - PRIORITY_FLOOR, 0))
        self._store.execute("DELETE FROM replay WHERE step <= ?", self._oldest_step())
        self._plan = None
        return taken

    def clear(self) -> None:
        self._store.execute("DELETE FROM replay")
        self._store.ledger.replay_credit, self._plan = 0.0, None

    def _oldest_step(self) -> int:
        """The earliest step whose groups the next batch may hold."""
        return self._store.ledger.step + 1 - self._options.replay_max_age

    def _due(self, batch_size: int) -> float:
        return self._store.ledger.replay_credit + self._options.replay_fraction * batch_size

    def _planned(self, batch_size: int) -> dict[int, int]:
        """Sizes by id. They are drawn ahead of the batch, since pacing must know how many fresh groups it needs."""
        if self._plan is None:
            self._plan, left = {}, min(self._due(batch_size) + 1e-9, batch_size - 1)
            for id_, size in self._drawn() if self._options.replay_fraction else []:
                if size > left:
                    break
                self._plan[id_] = size
                left -= size
        return self._plan

    def _drawn(self) -> list[tuple[int, int]]:
        """All groups, in the order of a draw without replacement, in proportion to priority."""
        sql = f"SELECT id, episodes, {self._options.replay_priority} FROM replay WHERE step >= ?"
        rows = self._store.execute(sql, self._oldest_step()).fetchall()
        lowest = min([0.0, *(priority for _, _, priority in rows)])
        rows.sort(key=lambda row: self._rng.expovariate(row[2] - lowest + PRIORITY_FLOOR))
        return [(id_, size) for id_, size, _ in rows]
