"""SIGTERM and Ctrl-C, put off while the weights are between two steps."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Stopped(SystemExit):
    pass


class StopSignals:
    def __init__(self) -> None:
        self._received: int | None = None
        self._held = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        numbers = [
            each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN
        ]
        earlier = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def hold(self) -> None:
        self._held = True

    @contextmanager
    def held(self) -> Iterator[None]:
        """It also ends a `hold` from before, unless it fails."""
        self.hold()
        yield
        self._held = False
        if self._received is not None:
            self._stop()

    def _receive(self, number: int, _frame: object) -> None:
        self._received = number
        if not self._held:
            self._stop()

    def _stop(self) -> None:
        self._held = True  # A second signal must not cut the save short.
        raise Stopped(128 + (self._received or 0))
