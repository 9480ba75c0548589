"""What the routes need from an inference engine."""

from typing import Protocol

from grpo_trainer.wire.generation import Generation, Sampling
from grpo_trainer.wire.weights import Manifest, ModelInfo, Sentinels, WeightVersion


class Engine(Protocol):
    info: ModelInfo

    def encode(self, text: str) -> list[int]: ...

    def decode(self, token_ids: list[int]) -> str: ...

    async def generate(self, prompt: list[int], sampling: Sampling) -> Generation:
        """Log-probs are those of the distribution that was sampled. A request waits through a pause."""

    async def pause(self) -> None:
        """Return once no forward pass is running and every cached key and value is forgotten."""

    async def resume(self, version: WeightVersion) -> None:
        """Label the weights, and go on. Requests in flight keep their tokens, and compute their cache again."""

    async def export_weights(self) -> Manifest:
        """Make the weights mappable by another process. Every call returns the same memory."""

    async def read_sentinels(self) -> Sentinels:
        """Read them from the parameters that the model holds now, not from what was exported."""
