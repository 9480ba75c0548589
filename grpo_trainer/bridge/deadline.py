"""Waits that end: at a deadline, or as soon as the other side is known to have failed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from grpo_trainer.threads import in_background

Result = TypeVar("Result")

POLL_SECONDS = 0.0005


@dataclass(frozen=True)
class Deadline:
    seconds: float
    check: Callable[[], None]
    """Raises when there is no more point in waiting."""

    def wait(self, done: Callable[[], bool], what: str) -> None:
        end = time.monotonic() + self.seconds
        while not done():
            self.check()
            if time.monotonic() > end:
                raise TimeoutError(f"waited {self.seconds:g} s for {what}")
            time.sleep(POLL_SECONDS)

    def call(self, work: Callable[[], Result], what: str) -> Result:
        """For work that blocks in a library, where nothing can interrupt it."""
        future = in_background(work)
        self.wait(future.done, what)
        return future.result()
