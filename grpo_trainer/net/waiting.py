"""Says what a role is waiting for, without flooding its log."""

import logging
import math
import os
import time
from typing import ClassVar

from grpo_trainer.errors import PeerFailure
from grpo_trainer.logs import NEWS, WAITING

log = logging.getLogger(__name__)

REPEAT_SECONDS = 30.0
RETRY_SECONDS = 0.25


class Waiting:
    """One wait. Where the role has a limit, `say` ends it."""

    limit_seconds: ClassVar[float] = math.inf

    def __init__(self, quiet_seconds: float = 0.0) -> None:
        self._began = time.monotonic()
        self._next_notice = self._began + quiet_seconds

    def say(self, what: str, news: bool = False) -> None:
        if time.monotonic() - self._began > self.limit_seconds:
            raise PeerFailure(
                f"It waited --stall-timeout, {self.limit_seconds:g} s, for {what}",
                "see that role's log",
                code="stalled",
            )
        if time.monotonic() >= self._next_notice:
            log.info("%s%s", WAITING, what, extra=NEWS if news else None)
            self._next_notice = time.monotonic() + REPEAT_SECONDS


def cause_of(error: BaseException) -> str:
    """The system's own words for a failure, from under a library's wrappers."""
    number, root = errno_of(error), _root_of(error)
    return os.strerror(number) if number > 0 else str(root)[:80] or type(root).__name__


def errno_of(error: BaseException) -> int:
    """The system's number for a failure, or 0 if it has none."""
    return getattr(_root_of(error), "errno", None) or 0


def _root_of(error: BaseException) -> BaseException:
    while (inner := error.__cause__ or error.__context__) and not getattr(error, "errno", None):
        error = inner
    return error
