"""The form of every role's log: how a line is written, followed and read back."""

import io
import logging
import os
import re
import sys
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

NEWS = {"news": True}
"""As a record's `extra`: grpo-run shows this line on its console too."""
WAITING = "waiting for "
"""The label of a line that a role repeats for as long as it waits."""
_NEWS_MARK = " [shown]"
_LINE = re.compile(rf"(?:[\d:]+ )?grpo-\w+: (warning: |error: |{WAITING})?(.*)")
_KINDS = {None: "info", "warning: ": "warning", "error: ": "error", WAITING: "waiting"}
_QUOTE = "  | "
# Control characters but for tab and newline, the marks that reorder a line, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class LogLine(NamedTuple):
    """A line that one of our roles has logged."""

    whole: str
    kind: str
    """info, waiting, warning or error."""
    text: str
    """What follows the label."""
    is_news: bool


def read_line(line: str) -> LogLine | None:
    """Take a log's line apart. None for a library's line."""
    whole = line.removesuffix(_NEWS_MARK)
    found = _LINE.match(whole)
    return LogLine(whole, _KINDS[found[1]], found[2], whole != line) if found else None


def log_to_stderr(command: str, marks_news: bool = False) -> None:
    """Send our packages' records to stderr. Under grpo-run, those for its console are marked."""

    def label(record: logging.LogRecord) -> bool:
        record.label = "warning: " if record.levelno >= logging.WARNING else ""
        record.mark = _NEWS_MARK if marks_news and getattr(record, "news", False) else ""
        return True

    handler = logging.StreamHandler()
    handler.addFilter(label)
    handler.setFormatter(_Formatter(f"%(asctime)s {command}: %(label)s%(message)s%(mark)s", "%H:%M:%S"))
    sys.excepthook = lambda _kind, error, _trace: print(
        as_entry("".join(traceback.format_exception(error))), file=sys.stderr
    )
    for package in ("grpo_trainer", "vllm_patching"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
        logger.propagate = False
    # On import, it asks for an optional kernel that we do not use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return as_entry(super().format(record))


def as_entry(text: str) -> str:
    """Make a text safe for a log. Its further lines are set off, so that users' text in it cannot pass for a role's."""
    return printable(text.rstrip("\n")).replace("\n", f"\n{_QUOTE}")


def quote_prints() -> None:
    """Set off what users' code prints, which is often what a model or a tool wrote."""
    sys.stdout, sys.stderr = (_Quoting(os.dup(stream.fileno())) for stream in (sys.stdout, sys.stderr))


class QuotingPipe:
    """For a child's output. What it or its own children write to `descriptor` goes to our stderr, set off."""

    def __init__(self) -> None:
        source, self.descriptor = os.pipe()
        self._relay = threading.Thread(target=self._copy, args=[source, os.dup(2)], daemon=True)
        self._relay.start()

    def close(self) -> None:
        """Let the last lines through. A process that has outlived the child may hold the pipe open for good."""
        os.close(self.descriptor)
        self._relay.join(timeout=1)

    @staticmethod
    def _copy(source: int, target: int) -> None:
        with open(source, encoding="utf-8", errors="replace", newline="\n") as lines, _Quoting(target) as quoted:
            while line := lines.readline(2**16):
                quoted.write(line.removesuffix("\n") + "\n")


class _Quoting(io.TextIOWrapper):
    def __init__(self, descriptor: int) -> None:
        super().__init__(io.FileIO(descriptor, "w"), "utf-8", write_through=True)
        self._at_line_start = True

    def write(self, text: str) -> int:
        for line in re.findall(r".*\n|.+", printable(text)):
            super().write(_QUOTE * self._at_line_start + line)
            self._at_line_start = line.endswith("\n")
        return len(text)


def printable(text: str) -> str:
    """What a terminal would obey is spelt out, as in \\x1b."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def without_passwords(text: str) -> str:
    """Remove the user and the password from each URL in the text."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


class Tail:
    """Reads the lines that are added to a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read_bytes = path.stat().st_size if path.exists() else 0

    def new_lines(self) -> list[str]:
        """The whole lines that have been added since the last call."""
        if not self._path.exists():
            return []
        with open(self._path, "rb") as file:
            # A trainer that goes back to an earlier checkpoint cuts its records.
            self._read_bytes = file.seek(min(self._read_bytes, file.seek(0, os.SEEK_END)))
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        return [line.decode(errors="replace").rstrip() for line in lines]
