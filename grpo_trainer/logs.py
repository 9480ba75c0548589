"""The form of every role's log: how a line is written, and how it is read back."""

import logging
import re
from typing import NamedTuple

NEWS = {"news": True}
"""As a record's `extra`: grpo-run shows this line on its console too."""
WAITING = "waiting for "
"""The label of a line that a role repeats for as long as it waits."""
_NEWS_MARK = " [shown]"
_LINE = re.compile(rf"(?:[\d:]+ )?grpo-\w+: (warning: |error: |{WAITING})?(.*)")
_KINDS = {None: "info", "warning: ": "warning", "error: ": "error", WAITING: "waiting"}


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
    handler.setFormatter(logging.Formatter(f"%(asctime)s {command}: %(label)s%(message)s%(mark)s", "%H:%M:%S"))
    for package in ("grpo_trainer", "vllm_patching"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
        logger.propagate = False
