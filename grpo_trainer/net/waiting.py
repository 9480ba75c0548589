"""Says what a role is waiting for, without flooding its log."""

import logging
import time

log = logging.getLogger(__name__)

REPEAT_SECONDS = 30.0
RETRY_SECONDS = 0.25


class Waiting:
    def __init__(self, quiet_seconds: float = 0.0) -> None:
        self._next_notice = time.monotonic() + quiet_seconds

    def say(self, what: str) -> None:
        if time.monotonic() >= self._next_notice:
            log.info("waiting for %s", what)
            self._next_notice = time.monotonic() + REPEAT_SECONDS
