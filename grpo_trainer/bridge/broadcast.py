"""The bridges that copy every weight: by broadcast, or to colocated servers that sleep while the trainer steps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from torch import Tensor

from grpo_trainer.bridge.base import ProbedBridge
from grpo_trainer.bridge.deltas import SparseSender
from grpo_trainer.bridge.interface import SyncReport
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import release_cached_gpu_memory
from grpo_trainer.bridge.outbox import Outbox
from grpo_trainer.bridge.sender import Sender
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import PeerFailure, Refused
from grpo_trainer.ranks import team
from grpo_trainer.ranks.parking import Parking
from grpo_trainer.ranks.stored import own_model
from grpo_trainer.wire.transfers import SLEEP_PATH, WAKE_PATH, Sleep, Wake
from grpo_trainer.wire.weights import WeightVersion


class BroadcastBridge(ProbedBridge):
    def __init__(self, servers: Servers, config: TrainConfig) -> None:
        self._servers = servers
        self.before_step()
        super().__init__(servers, team.keep(own_model, config.model_name, servers.served.dtype))
        self._sender = Sender(servers, team.keep(Outbox, self.model), config)
        self._sparse = SparseSender(servers, self.model) if config.sparse_sync else None
        self._model_loaded()
        servers.in_turn(self._welcome)
        self._sync(self.version)  # Whatever the servers held, they now hold this trainer's model.

    def _model_loaded(self) -> None:
        """Called once, before the first sync."""

    def _welcome(self, link: ServerLink) -> None:
        self._sender.connect(link)

    def _deliver(self, version: WeightVersion) -> int:
        sums = self._sender.checksums()
        staged = self._sparse.stage() if self._sparse else 0
        self._make_ready()
        lacking = self._sparse.apply(sums) if self._sparse else self._servers.links
        return staged + self._sender.send(list(lacking), sums)

    def _make_ready(self) -> None:
        self._servers.each(ServerLink.pause)


class ColocatedBridge(BroadcastBridge):
    _parking: Parking | None = None

    def take_turns_with(self, state: Callable[[], Iterable[Tensor]]) -> None:
        if self._parking:
            team.everywhere(self._parking.hold, state)
        elif team.current.device.type == "cpu":  # It frees nothing there, but keeps a GPU's path in use.
            self._parking = team.keep(Parking, state)

    def _model_loaded(self) -> None:
        """The first publish already wakes the cache. Where the GPU has room for both sides, nothing need move."""
        if team.current.must_park:
            self._parking = team.keep(Parking, self.model.parameters)

    @contextmanager
    def readable(self) -> Iterator[None]:
        """The servers may be gone, which is when a checkpoint matters most."""
        served = not self._servers.links[0].paused
        try:
            self.before_step()
        except (PeerFailure, Refused):
            served = False
            self._fetch()
        yield
        with suppress(PeerFailure, Refused):  # The next step meets it again.
            if served:
                self.publish()

    def before_step(self) -> None:
        self._servers.each(lambda link: link.pause(SLEEP_PATH, Sleep(2, link.attempt)))
        self._fetch()

    def publish(self) -> SyncReport:
        if self._servers.links[0].paused and not self.unpublished:  # The sleep discarded them, so they go again.
            return self._sync(self.version)
        return super().publish()

    def _deliver(self, version: WeightVersion) -> int:
        self.before_step()
        sent_bytes = super()._deliver(version)
        if self._parking:  # The publish wakes the cache, which needs the room.
            self._probe.score_ahead()
            team.everywhere(self._parking.park, team.current.device.type)
        return sent_bytes

    def _make_ready(self) -> None:
        team.everywhere(release_cached_gpu_memory)
        self._servers.each(lambda link: link.post(WAKE_PATH, Wake("weights", link.attempt)))

    def _fetch(self) -> None:
        if self._parking:
            team.everywhere(self._parking.fetch)
