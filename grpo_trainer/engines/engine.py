"""What the routes need from an inference engine."""

from typing import Any, Protocol, runtime_checkable

from grpo_trainer.bridge.server.engine import UpdatableEngine
from grpo_trainer.wire.generation import Generation, Sampling
from grpo_trainer.wire.images import Image


class Engine(UpdatableEngine, Protocol):
    """An engine that generates."""

    tokenizer: Any
    """One of transformers', which this module does not import."""
    processor: Any
    """An `ImageProcessor`, or None if the engine takes no images."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, token_ids: list[int]) -> str: ...

    async def generate(self, prompt: list[int], sampling: Sampling, images: tuple[Image, ...] = ()) -> Generation:
        """Log-probs are those of the distribution that was sampled. A request waits through a pause."""


@runtime_checkable
class Prioritising(Protocol):
    """An engine that can let a request pass those that wait."""

    async def generate_first(self, prompt: list[int], sampling: Sampling, images: tuple[Image, ...] = ()) -> Generation:
        """As `Engine.generate`, but the request takes the first place that becomes free."""
