"""What went wrong in users' code, as a value, and a log that names each kind of fault once."""

import logging
import os
import re
import reprlib
import traceback
from typing import Any

from grpo_trainer.base.logs import printable
from grpo_trainer.wire.grading import Failure
from grpo_trainer.wire.limits import LARGEST_NUMBER

log = logging.getLogger(__name__)

LONGEST_CAUSE, LONGEST_TRACEBACK = 300, 4000
MOST_KINDS = 100
COSTS_ITS_EPISODE = "that costs only its episode, and others of this kind are counted in episode/failed_share"
_own_pid = os.getpid()


def own_this_fork() -> None:
    """Call in a fork of ours that runs users' code, so that `failure_from` does not take it for one of theirs."""
    global _own_pid
    _own_pid = os.getpid()


def failure_from(error: BaseException) -> Failure:
    """An exception's last line and its traceback, both cut to a size that can be sent and logged.

    In a child that users' code has forked, the exception ends the child, which would else go on with our work.
    """
    if os.getpid() != _own_pid:
        code = error.code if isinstance(error, SystemExit) else 1
        os._exit(code if isinstance(code, int) else int(code is not None))
    described = traceback.TracebackException.from_exception(error)
    lines = [line if len(line) < 1000 else f"{line[:1000]}...\n" for line in described.format()]
    cause = f"{type(error).__name__}: {described}"[:LONGEST_CAUSE].replace("\n", "\\n")
    return Failure(printable(cause), printable("".join(lines)[-LONGEST_TRACEBACK:]))


def as_reward(value: Any) -> float | None:
    """The value as a number, if it is one, finite, and small enough to train on."""
    try:
        is_number = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
        return float(value) if is_number and abs(float(value)) <= LARGEST_NUMBER else None
    except (TypeError, ValueError, OverflowError):
        return None


def no_reward(who: str, value: Any) -> Failure:
    """The failure of giving this in place of a reward."""
    return Failure(f"{who} no finite number up to {LARGEST_NUMBER:g}: {in_brief(value)}")


def in_brief(value: Any) -> str:
    """A short form of anything that users' code may return, however large or deep."""
    try:
        return printable(reprlib.repr(value)[:80])
    except ValueError:  # An integer of thousands of digits.
        return f"a huge {type(value).__name__}"


class FailureLog:
    """Logs the first failure of each kind. An exception is of another kind if another line raises it."""

    def __init__(self) -> None:
        self._kinds: set[tuple[str, str]] = set()

    def note(self, who: str, failure: Failure, cost: str = COSTS_ITS_EPISODE) -> None:
        raised_at = "".join(re.findall(r'(?m)^  File ".*", line \d+', failure.traceback)[-1:])
        kind = who, failure.cause.partition(":")[0] + raised_at
        if kind not in self._kinds and len(self._kinds) < MOST_KINDS:
            self._kinds.add(kind)
            log.warning("%s failed (%s); %s%s", who, failure.cause, cost, f"\n{failure.traceback}".rstrip())
