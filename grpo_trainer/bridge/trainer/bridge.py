"""The update protocol, which every bridge follows: pause, write, publish the version, resume, and prove."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from torch import Tensor

from grpo_trainer.base.signals import Stopping, signals_deferred
from grpo_trainer.bridge.trainer.probe import Probe
from grpo_trainer.bridge.trainer.servers import ServerLink, Servers
from grpo_trainer.model.model import Model
from grpo_trainer.wire.weights import WeightVersion

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SyncReport:
    """What one publish took."""

    sent_bytes: int = 0
    sync_seconds: float = 0.0
    """The bridge's own work, proofs included, and its waits for the servers to stand still."""
    pause_seconds: float = 0.0
    """How long the server stood still."""
    probe_gap: float | None = None


class Bridge(ABC):
    """Keeps the servers' weights equal to a model's. A subclass supplies the way in which the weights travel."""

    writes_in_place = False
    """True if the model's tensors are the servers', so that the optimizer's step must be inside the pause."""
    pauses = True
    """False if the servers can switch to the new weights while they go on generating."""

    def __init__(self, servers: Servers, model: Model) -> None:
        self.model, model.writable = model, False
        self.version = WeightVersion(servers.attempt, 0)
        """The last version that was published."""
        self._servers = servers
        self._probe = Probe(model)
        self._report, self._waited_seconds = SyncReport(), 0.0

    def open(self) -> None:
        """Make the servers hold this model as version 0, whatever they held."""
        self._servers.in_turn(self._prepare)
        self._sync(self.version)

    def take_turn(self) -> None:  # noqa: B027 - only colocation has turns.
        """Call before a step's first forward pass. Colocated servers sleep from now until the next publish."""

    @contextmanager
    def updating(self, publish: bool = True) -> Iterator[None]:
        """Change the model's weights within this block, and nowhere else. A stop waits for all but its probe.

        The block ends with a `publish`, unless more updates are to go into the same version.
        """
        with signals_deferred():
            if self.writes_in_place:
                started = time.monotonic()
                self._pause()
                self._waited_seconds += time.monotonic() - started
            self.model.version, self.model.writable = None, True
            try:
                yield
            finally:
                self.model.writable = False
            if publish:
                self.publish()

    def publish(self) -> SyncReport:
        """If the weights have changed, give them to the servers as the next version, and prove that they arrived."""
        self._report = self._sync(self.version.next()) if self.model.version is None else self._republish()
        return self._report

    def publish_as(self, number: int) -> None:
        """Publish restored weights under the number that they had. Until then, a resuming bridge keeps rollouts out."""
        self._sync(WeightVersion(self.version.attempt, number))
        self._servers.open(restored=True)

    def take_report(self) -> SyncReport:
        """The report of the last publish, or an empty one if there has been none since the last call."""
        report, self._report = self._report, SyncReport()
        return report

    def check(self) -> None:
        """Call while waiting. It syncs the servers that have returned, and raises if none is left."""
        self._servers.drop_the_lost()
        if self._servers.arrived and self.model.version:
            self._sync(self.version)

    def competes_with_servers(self) -> bool:
        """True if the trainer's passes would slow the sampling down."""
        return self._servers.compete_with(self.model.ranks)

    def holds_weights(self) -> bool:
        """False once the weights have gone, with a rank that held a shard or a server that held the memory."""
        return not self.model.ranks.broken

    def register_offload(self, tensors: Callable[[], Iterable[Tensor]]) -> None:  # noqa: B027
        """Name all that the trainer holds. Under colocation it may be on the host from a publish to the next turn."""

    def on_device(self) -> AbstractContextManager[None]:
        """Bring offloaded tensors back to the device, so that they can be read between steps."""
        return nullcontext()

    def _sync(self, version: WeightVersion) -> SyncReport:
        started, servers = time.monotonic(), self._servers
        servers.admit(self._prepare)
        sent_bytes = self._stage(version)
        if self.pauses:
            self._pause()
        sent_bytes += self._deliver()
        pause_seconds = max(servers.each(lambda link: link.publish(version)))
        self.version = self.model.version = version
        gap = self._prove()
        waited, self._waited_seconds = self._waited_seconds, 0.0
        return SyncReport(sent_bytes, time.monotonic() - started + waited, pause_seconds, gap)

    def _prove(self) -> float | None:
        """Probe the servers, and open those that were closed until then. Returns the gap, or None at a stop."""
        try:
            gap = self._probe.check(self._servers)
        except Stopping:  # A checkpoint holds the trainer's weights, so it needs no proof of the servers'.
            log.info("stopping, so the probe of version %d is not awaited", self.version.number)
            return None
        self._servers.open()
        return gap

    def _pause(self) -> None:
        """Stop every server's forward passes, and make it forget its cache. It does nothing inside a pause."""
        self._servers.each(ServerLink.pause)

    def _prepare(self, link: ServerLink) -> None:  # noqa: B027
        """Make a server ready for its first update."""

    def _stage(self, version: WeightVersion) -> int:
        """Do what can be done while the servers still generate. Returns the bytes sent."""
        return 0

    @abstractmethod
    def _deliver(self) -> int:
        """Inside the pause: finish the write. Returns the bytes sent."""

    def _republish(self) -> SyncReport:
        """What a publish does when the weights are unchanged."""
        return SyncReport()
