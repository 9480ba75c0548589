"""What the server's side of a bridge needs from an engine's front end, and how a server ends with its engine."""

from typing import NoReturn, Protocol

from grpo_trainer.base.processes import exit_at_once
from grpo_trainer.bridge.server.adapters import Adapters
from grpo_trainer.bridge.server.worker import Workers
from grpo_trainer.errors import PeerFailure
from grpo_trainer.wire.weights import ModelInfo, WeightVersion


class UpdatableEngine(Protocol):
    """An engine whose weights a trainer can update."""

    info: ModelInfo
    workers: Workers
    adapters: Adapters
    """Every request for the served model holds a lease on the current adapter."""

    async def pause(self) -> None:
        """Return once no forward pass is running and every cached key and value is forgotten."""

    async def resume(self, version: WeightVersion | None) -> None:
        """Label the weights, wake the cache, and go on. Requests in flight keep their tokens."""

    def require_sleep(self) -> None:
        """Raise unless the engine can sleep."""

    async def sleep(self, level: int) -> None:
        """Pause, and release the memory of the cache and the weights. At level 1, the CPU keeps a copy of these."""

    async def wake_weights(self) -> None:
        """Take their memory back, and stay paused."""


def end_server(cause: str) -> NoReturn:
    """End a server whose engine has died. Its callers lose their connections, as they would if it were killed."""
    exit_at_once("grpo-serve", PeerFailure(cause, "see the lines above, and start it again", code="engine_died"))
