"""One answer while it is being sampled."""

import random
from dataclasses import dataclass, field
from typing import Literal

from grpo_trainer.engines.embedded.model import LowRank
from grpo_trainer.wire.generation import Sampling, TokenLogprobs
from grpo_trainer.wire.images import Image
from grpo_trainer.wire.weights import WeightVersion


@dataclass(eq=False)
class Sequence:
    """One completion while it is being sampled."""

    prompt: list[int]
    sampling: Sampling
    stop_ids: frozenset[int]
    rng: random.Random
    adapter: LowRank | None = None
    images: tuple[Image, ...] = ()
    position_shift: int = 0
    """What its images add to the positions of the tokens after them, under multimodal RoPE."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    first_version: WeightVersion | None = None
    finish_reason: Literal["stop", "length"] | None = None

    @property
    def all_ids(self) -> list[int]:
        return self.prompt + self.token_ids

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for sequences that have the same cache."""
        return id(self.adapter), self.images, *self.all_ids

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.token_ids)

    @property
    def longest(self) -> int:
        """The length that it may reach."""
        return len(self.prompt) + (self.sampling.max_tokens or 0)
