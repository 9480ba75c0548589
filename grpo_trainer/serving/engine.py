"""What the routes need from an inference engine."""

from typing import Protocol, runtime_checkable

from grpo_trainer.serving.adapters import Adapters
from grpo_trainer.serving.workers import Workers
from grpo_trainer.wire.generation import Generation, Sampling
from grpo_trainer.wire.weights import ModelInfo, WeightVersion


class Engine(Protocol):
    info: ModelInfo
    workers: Workers
    adapters: Adapters
    """Every request for the served model holds a lease on the current one."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, token_ids: list[int]) -> str: ...

    async def generate(self, prompt: list[int], sampling: Sampling) -> Generation:
        """Log-probs are those of the distribution that was sampled. A request waits through a pause."""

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


@runtime_checkable
class Prioritising(Protocol):
    """An engine that can let a request pass those that wait."""

    async def generate_first(self, prompt: list[int], sampling: Sampling) -> Generation:
        """As `Engine.generate`, but the request takes the first place that becomes free."""
