"""All that the trainer knows of a bridge."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.wire.weights import WeightVersion


@dataclass(frozen=True)
class SyncReport:
    sent_bytes: int = 0
    sync_seconds: float = 0.0
    """The bridge's own work, proofs included."""
    pause_seconds: float = 0.0
    """How long the server stood still."""
    probe_gap: float | None = None


class Bridge(Protocol):
    model: PreTrainedModel
    """The model to train. When the bridge opens, the server serves its weights as `version`."""
    version: WeightVersion
    unpublished: bool
    """Whether the model has been written to since."""

    def check(self) -> None:
        """Call while waiting. It syncs servers that have returned, and raises if none is left."""

    def holds_weights(self) -> bool:
        """False once the memory that the model lies in has gone with its server, or a rank has ended."""

    def take_turns_with(self, state: Callable[[], Iterable[Tensor]]) -> None:
        """Under colocation, these tensors are on the CPU, and must not be read, from each publish to the next step."""

    def readable(self) -> AbstractContextManager[None]:
        """For reading them between steps."""

    def before_step(self) -> None:
        """Call before computing gradients. The server may generate nothing from now until `publish`."""

    def before_write(self) -> None:
        """Call before changing a parameter. The server may generate nothing from now until `publish`."""

    def publish(self) -> SyncReport:
        """Make the model's weights the server's, as the next version if they changed, and prove that they arrived."""

    def publish_as(self, number: int) -> None:
        """Likewise, for restored weights that had this number. Until then, a resuming bridge keeps rollouts out."""
