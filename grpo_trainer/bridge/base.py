"""What every bridge does around its own way of moving weights: count versions, keep time, and probe."""

import time
from abc import ABC, abstractmethod
from contextlib import suppress

from transformers import PreTrainedModel

from grpo_trainer.bridge.interface import SyncReport
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.proofs import Probe
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.wire.weights import WEIGHTS_PATH, Claim, WeightVersion


class ProbedBridge(ABC):
    def __init__(self, link: ServerLink, model: PreTrainedModel) -> None:
        self.model = model
        self.version = WeightVersion(link.attempt, 0)
        self.unpublished = False
        self._link = link
        self._probe = Probe(link, model)

    def check(self) -> None:  # noqa: B027
        pass

    def holds_weights(self) -> bool:
        """A CPU's shared file lives while anyone maps it. A GPU's allocation ends with the process that made it."""
        if not (self._link.shares and self.model.device.type == "cuda"):
            return True
        with suppress(UserError, Refused):
            self._link.post(f"{WEIGHTS_PATH}/heartbeat", Claim(self._link.attempt), timeout=5)
            return True
        return False

    def before_step(self) -> None:  # noqa: B027
        pass

    def before_write(self) -> None:
        self.unpublished = True

    def publish(self) -> SyncReport:
        return self._sync(self.version.next()) if self.unpublished else SyncReport()

    def publish_as(self, number: int) -> None:
        self._sync(WeightVersion(self.version.attempt, number))
        self._link.open()

    @abstractmethod
    def _deliver(self, version: WeightVersion) -> tuple[int, float]:
        """Have the server serve the model as this version. Returns the bytes sent, and the seconds of the pause."""

    def _sync(self, version: WeightVersion) -> SyncReport:
        started = time.monotonic()
        sent_bytes, pause_seconds = self._deliver(version)
        self.version, self.unpublished = version, False
        gap = self._probe.check()
        return SyncReport(sent_bytes, time.monotonic() - started, pause_seconds, gap)
