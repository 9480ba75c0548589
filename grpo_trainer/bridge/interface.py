"""All that the trainer knows of a bridge."""

from dataclasses import dataclass
from typing import Protocol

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
        """Call while waiting. It raises if a server that the bridge started has ended."""

    def holds_weights(self) -> bool:
        """False once the memory that the model lies in has gone with its server."""

    def before_step(self) -> None:
        """Call before computing gradients. The server may generate nothing from now until `publish`."""

    def before_write(self) -> None:
        """Call before changing a parameter. The server may generate nothing from now until `publish`."""

    def publish(self) -> SyncReport:
        """Make the model's weights the server's, as the next version if they changed, and prove that they arrived."""

    def publish_as(self, number: int) -> None:
        """Likewise, for restored weights that had this number. Until then, a resuming bridge keeps rollouts out."""
