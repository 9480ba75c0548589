"""What the routes share. A reset replaces its parts, so a handler must not keep one across an await."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.errors import Refused
from grpo_trainer.rollout_api.atropos_pacing import AtroposPacing
from grpo_trainer.rollout_api.pacing import Pacing
from grpo_trainer.rollout_api.producers import Producer, Producers
from grpo_trainer.rollout_api.queue import GroupQueue
from grpo_trainer.rollout_api.store import Store
from grpo_trainer.wire.atropos import PostedGroup
from grpo_trainer.wire.rollouts import LONG_POLL_SECONDS, EvaluationResult

log = logging.getLogger(__name__)


SWEEP_PAUSE_SECONDS = 0.002
"""A request takes several turns of the event loop, and should not wait for a sweep in each."""
Found = TypeVar("Found")


class LongPolls:
    """Wakes the requests that wait for something to change."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def poll(self, look: Callable[[], Found]) -> Found:
        """Look again after each change, until something is found or the long poll's time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS):
                while not (found := look()):
                    await self._changed.wait()
                return found
        return look()


class PendingEvaluation:
    """The evaluation that the trainer has asked for, with the results that have come."""

    def __init__(self, evaluation_id: str | None = None) -> None:
        self.id = evaluation_id
        self.results: dict[int, EvaluationResult] = {}

    def is_owed_by(self, producer: Producer) -> bool:
        return self.id is not None and producer.settings.evaluates and producer.env_id not in self.results

    def record(self, result: EvaluationResult) -> None:
        if result.evaluation_id == self.id:
            self.results[result.env_id] = result


class State:
    """What the rollout API's handlers share."""

    last_refusal: str | None

    def __init__(self, store: Store, options: QueueOptions) -> None:
        self._store = store
        self._options = options
        self.polls = LongPolls()
        self._load()

    def reset(self) -> None:
        self._store.erase()
        self._load()

    async def sweep(self) -> None:
        """Delete the spent groups, and let other requests be answered meanwhile."""
        with suppress(Refused):  # The disk is full. They have been counted, and the next sweep tries again.
            while self.queue.sweep():
                await asyncio.sleep(SWEEP_PAUSE_SECONDS)

    def note_refusal(self, refusal: Refused) -> Refused:
        """Atropos's clients log only the status, so the reason goes to our log and to the waiting trainer."""
        if self.last_refusal is None:
            log.warning("refused an environment's request: %s", refusal)
        self.last_refusal = str(refusal)
        return refusal

    def _load(self) -> None:
        self.queue = GroupQueue(self._store, self._options)
        self.producers = Producers(self._store)
        self.pacing = Pacing(self.queue, self.producers)
        self.atropos_pacing = AtroposPacing(self.queue, self.producers, self.pacing)
        self.evaluation = PendingEvaluation()
        self.trainer_heard = False
        self.latest: PostedGroup | None = None
        self.last_refusal = None
