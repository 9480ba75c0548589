"""Long polls, which wake when something has changed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from grpo_trainer.wire.rollouts import LONG_POLL_SECONDS

Found = TypeVar("Found")


class Changes:
    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def poll(self, look: Callable[[], Found]) -> Found:
        """Look again after each change, until something is found or the long poll's time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS):
                while not (found := look()):
                    await self._changed.wait()
                return found
        return look()
