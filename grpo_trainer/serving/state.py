"""Who may write the weights, and whether they are fit to serve."""

import os
import time
from dataclasses import dataclass, field
from typing import Literal

from grpo_trainer.errors import Refused
from grpo_trainer.wire.weights import AWAIT_TRAINER_VARIABLE, TRAINER_SILENCE_SECONDS, WeightVersion


@dataclass
class WeightState:
    version: WeightVersion | None = None
    owner: str | None = None
    """The attempt that is attached."""
    owner_shares: bool = False
    writer: str | None = None
    """The attempt that paused the engine, until it publishes."""
    closed: bool = False
    pristine: bool = True
    whole: bool = field(default_factory=lambda: AWAIT_TRAINER_VARIABLE not in os.environ)
    """False from when the weights are discarded, or a copy begins, until they have been proved."""
    asleep: Literal["weights and cache", "cache"] | None = None
    _heard: float = 0.0

    @property
    def name(self) -> Literal["serving", "paused", "asleep", "torn"]:
        tended = self.writer is not None and self.writer == self.owner and self.owned
        if not tended and (self.writer is not None or not self.whole):
            return "torn"
        return "asleep" if self.asleep else "paused" if tended else "serving"

    @property
    def owned(self) -> bool:
        return self.owner is not None and time.monotonic() - self._heard < TRAINER_SILENCE_SECONDS

    def claim(self, attempt: str) -> None:
        if self.owner != attempt and self.owned:
            raise Refused(
                409,
                "Another trainer is attached to the server",
                "stop it, or start a server for this one",
                code="server_taken",
            )
        self.whole = self.name != "torn" and self.whole
        self.owner, self.owner_shares, self._heard = attempt, False, time.monotonic()

    def heard_from(self, attempt: str | None) -> None:
        if attempt != self.owner:
            raise Refused(
                409,
                "The server was restarted, or another trainer has taken it over",
                "start this one again",
                code="attachment_lost",
            )
        self._heard = time.monotonic()
