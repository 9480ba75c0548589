"""What a signal to stop does: it ends a command in good order, and waits while work must not be cut short."""

import asyncio
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
AGAIN_AFTER_SECONDS = 0.2


class _Exit(SystemExit):
    """Unlike its base, it can be watched by a weak reference."""


def is_stop(error: BaseException) -> bool:
    """True for the exit that a signal raised, and False for one that code has called for."""
    return isinstance(error, _Exit)


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Turn a signal into SystemExit, which unwinds the stack, so that a role lets go of what it holds.

    An import or a finalizer can swallow that exit. If it is freed within the block, the signal is sent again.
    """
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

    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, stay.
            signal.signal(number, receive)
    try:
        yield
    finally:
        inside = False


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold a signal back until the block has ended. If the block raises, its error takes the signal's place."""
    received: list[int] = []
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])


async def until_signalled() -> None:
    """Wait in an event loop for SIGINT or SIGTERM."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await stop.wait()
