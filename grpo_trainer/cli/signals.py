"""Turns a signal to stop into an exit, which unwinds the stack, so that a role lets go of what it holds."""

import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

AGAIN_AFTER_SECONDS = 0.2


class _Exit(SystemExit):
    """Unlike its base, it can be watched by a weak reference."""


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """An import, or a finalizer, can swallow the exit. If it is freed within the block, the signal is sent again."""
    inside = True

    def send(number: int) -> None:
        if inside:
            os.kill(os.getpid(), number)

    def send_later(number: int) -> None:
        if inside:  # Not at once, as this is a finalizer too.
            timer = threading.Timer(AGAIN_AFTER_SECONDS, send, [number])
            timer.daemon = True
            timer.start()

    def watched_exit(number: int) -> _Exit:
        weakref.finalize(ending := _Exit(128 + number), send_later, number)
        return ending

    def receive(number: int, _frame: object) -> None:
        raise watched_exit(number)  # In a variable here, its own traceback would keep it alive.

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, stay.
            signal.signal(number, receive)
    try:
        yield
    finally:
        inside = False
