"""What a signal to stop does: it ends a command in good order, and waits while work must not be cut short."""

import asyncio
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
AGAIN_AFTER_SECONDS = 0.2

_held: list[int] = []
"""The signals that `signals_deferred` is holding back."""


class Stopping(SystemExit):
    """Ends a wait that a stop must not sit through. Unless it is caught, the held signal then acts."""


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
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    # Within another such block there is nothing left to hold, and the outer one delivers.
    unheld = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, _hold)]
    handlers = {number: signal.signal(number, _hold) for number in unheld}
    delivers = True
    try:
        yield
    except BaseException as error:
        delivers = isinstance(error, Stopping)
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if handlers and _held:
            first, _held[:] = _held[0], []
            if delivers:
                signal.raise_signal(first)


def _hold(number: int, _frame: object) -> None:
    _held.append(number)


def raise_if_stopping() -> None:
    """Call in a long wait. Raises `Stopping` if a signal is being held back, or the caller is cleaning up after one."""
    if _held or isinstance(sys.exception(), SystemExit | KeyboardInterrupt):
        raise Stopping(128 + (_held[0] if _held else signal.SIGTERM))


async def until_signalled() -> None:
    """Wait in an event loop for SIGINT or SIGTERM."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await stop.wait()
