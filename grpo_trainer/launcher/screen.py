"""Keeps a view at the foot of the terminal. What the process prints or logs meanwhile goes above it."""

import io
import logging
import sys
import threading
from collections import deque
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress

import rich.console
from rich.live import Live
from rich.segment import Segments
from rich.text import Text

from grpo_trainer.base.logs import printable

SECONDS_A_FRAME = 0.25
LAST_FRAME_SECONDS = 5.0
"""How long a terminal that takes no output may hold up the end."""


def has_terminal() -> bool:
    """Both streams, or what is sent to a file would be shown, or what is shown would not pass through us."""
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        return False
    console = rich.console.Console()
    return console.is_interactive and not console.options.ascii_only


class Screen:
    """One thread does all the writing, so that neither a signal nor a log line can cut into a frame."""

    def __init__(self, view: rich.console.RenderableType) -> None:
        self._view = view
        self._live = Live(
            console=rich.console.Console(file=sys.stdout, highlight=False),
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._width = 0
        self._printed = _Lines()
        self._redirections = ExitStack()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._draw, daemon=True)

    def open(self) -> None:
        self._thread.start()
        for handler in logging.getLogger("grpo_trainer").handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr:
                self._redirections.callback(handler.setStream, handler.setStream(self._printed))
        self._redirections.enter_context(redirect_stdout(self._printed))
        self._redirections.enter_context(redirect_stderr(self._printed))

    def close(self) -> None:
        self._redirections.close()
        self._done.set()
        self._thread.join(LAST_FRAME_SECONDS)

    def _draw(self) -> None:
        with suppress(OSError), self._live as live:  # The terminal may go away, which is no reason to stop a run.
            live.console.show_cursor()  # Else a launcher that is killed would leave it hidden.
            while not self._done.wait(SECONDS_A_FRAME):
                self._frame()
            self._frame()

    def _frame(self) -> None:
        try:
            self._live.update(Segments(self._live.console.render(self._view)))
        except Exception as error:  # The lines above it must go on.
            self._live.update(Text(printable(f"The live view failed: {error!r}")))
        with self._live.console as console:  # One write, against flicker.
            if console.width < self._width:  # The terminal has wrapped the last frame, so its height is unknown.
                console.clear()
            self._width = console.width
            if lines := self._printed.take():
                console.print(Text(printable("\n".join(lines))))
            self._live.refresh()


class _Lines(io.StringIO):
    def __init__(self) -> None:
        super().__init__()
        self._whole: deque[str] = deque(maxlen=10_000)
        self._begun = ""

    def write(self, text: str) -> int:
        *whole, self._begun = (self._begun + text).split("\n")
        self._whole.extend(whole)
        return len(text)

    def take(self) -> list[str]:
        return [self._whole.popleft() for _ in range(len(self._whole))]
