"""What every bridge does around its own way of moving weights: count versions, keep time, and probe."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress

from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.bridge.interface import SyncReport
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.proofs import Probe
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.ranks import team
from grpo_trainer.wire.weights import WEIGHTS_PATH, Claim, WeightVersion


class ProbedBridge(ABC):
    def __init__(self, servers: Servers, model: PreTrainedModel) -> None:
        self.model = model
        self.version = WeightVersion(servers.attempt, 0)
        self.unpublished = False
        self._servers = servers
        self._probe = Probe(model)

    def check(self) -> None:
        self._servers.drop_the_lost()
        if self._servers.arrived and not self.unpublished:
            self._sync(self.version)

    def holds_weights(self) -> bool:
        """A CPU's shared file lives while anyone maps it. A GPU's allocation ends with the process that made it."""
        link = self._servers.links[0]
        if team.current.broken or not (link.shares and self.model.device.type == "cuda"):
            return not team.current.broken
        with suppress(UserError, Refused):
            link.post(f"{WEIGHTS_PATH}/heartbeat", Claim(link.attempt), timeout=5)
            return True
        return False

    def take_turns_with(self, state: Callable[[], Iterable[Tensor]]) -> None:  # noqa: B027
        pass

    def readable(self) -> AbstractContextManager[None]:
        return nullcontext()

    def before_step(self) -> None:  # noqa: B027
        pass

    def before_write(self) -> None:
        self.unpublished = True

    def publish(self) -> SyncReport:
        return self._sync(self.version.next()) if self.unpublished else SyncReport()

    def publish_as(self, number: int) -> None:
        self._sync(WeightVersion(self.version.attempt, number))
        self._servers.open(restored=True)

    def _welcome(self, link: ServerLink) -> None:  # noqa: B027
        """Make a server ready for its first delivery."""

    @abstractmethod
    def _deliver(self, version: WeightVersion) -> int:
        """Get the model to the servers, for them to publish. Returns the bytes sent."""

    def _sync(self, version: WeightVersion) -> SyncReport:
        started, servers = time.monotonic(), self._servers
        servers.admit(self._welcome)
        sent_bytes = self._deliver(version)
        pause_seconds = max(servers.each(lambda link: link.publish(version)))
        self.version, self.unpublished = version, False
        gap = self._probe.check(servers)
        servers.open()
        return SyncReport(sent_bytes, time.monotonic() - started, pause_seconds, gap)
