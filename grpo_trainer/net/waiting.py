"""Says what a role is waiting for, without flooding its log."""

import logging
import math
import os
import time
from typing import ClassVar

from grpo_trainer.errors import PeerFailure

log = logging.getLogger(__name__)

REPEAT_SECONDS = 30.0
RETRY_SECONDS = 0.25


class Waiting:
    """One wait. Where the role has a limit, `say` ends it."""

    limit_seconds: ClassVar[float] = math.inf

    def __init__(self, quiet_seconds: float = 0.0) -> None:
        self._began = time.monotonic()
        self._next_notice = self._began + quiet_seconds

    def say(self, what: str) -> None:
        if time.monotonic() - self._began > self.limit_seconds:
            raise PeerFailure(f"It waited --stall-timeout, {self.limit_seconds:g} s, for {what}; see that role's log.")
        if time.monotonic() >= self._next_notice:
            log.info("waiting for %s", what)
            self._next_notice = time.monotonic() + REPEAT_SECONDS


def cause_of(error: BaseException) -> str:
    """The system's own words, from under a library's wrappers."""
    while (inner := error.__cause__ or error.__context__) and not getattr(error, "errno", None):
        error = inner
    number = getattr(error, "errno", None)
    return os.strerror(number) if number and number > 0 else str(error)[:80] or type(error).__name__
