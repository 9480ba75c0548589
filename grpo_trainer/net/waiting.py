"""Says what a role is waiting for, without flooding its log."""

import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from grpo_trainer.base.logs import NEWS, WAITING
from grpo_trainer.errors import PeerFailure

log = logging.getLogger(__name__)

REPEAT_SECONDS = 30.0
RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class Patience:
    """When a role gives up waiting for another."""

    limit_seconds: float = math.inf
    check: Callable[[], None] = lambda: None
    """Raises when there is no more point in waiting."""


FOR_EVER = Patience()


class Waiting:
    """One wait, which is logged now and then."""

    def __init__(self, patience: Patience = FOR_EVER, quiet_seconds: float = 0.0) -> None:
        self._patience = patience
        self._began = time.monotonic()
        self._next_notice = self._began + quiet_seconds

    def say(self, what: str, news: bool = False) -> None:
        """Log what is awaited, unless that was done lately. Raises when patience is at an end."""
        self._patience.check()
        if time.monotonic() - self._began > (limit := self._patience.limit_seconds):
            raise PeerFailure(
                f"It waited --stall-timeout, {limit:g} s, for {what}", "see that role's log", code="stalled"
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
