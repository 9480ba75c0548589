"""What the routes share. A reset replaces its parts, so a handler must not keep one across an await."""

import logging

from grpo_trainer.api.changes import Changes
from grpo_trainer.api.evaluation import Evaluation
from grpo_trainer.api.pacing import Pacing
from grpo_trainer.api.producers import Producers
from grpo_trainer.api.queue import GroupQueue
from grpo_trainer.api.stock import StockPacing
from grpo_trainer.api.store import Store
from grpo_trainer.config.options import QueueOptions
from grpo_trainer.errors import Refused
from grpo_trainer.wire.rollouts import Group

log = logging.getLogger(__name__)


class State:
    last_refusal: str | None

    def __init__(self, store: Store, options: QueueOptions) -> None:
        self._store = store
        self._options = options
        self.changes = Changes()
        self._load()

    def reset(self) -> None:
        self._store.erase()
        self._load()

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
        self.stock = StockPacing(self.queue, self.producers, self.pacing)
        self.evaluation = Evaluation()
        self.trainer_heard = False
        self.latest: Group | None = None
        self.last_refusal = None
