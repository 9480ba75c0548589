"""The run directory (--save-path), and the records that grow in it."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from grpo_trainer.errors import UserError
from grpo_trainer.monitoring.progress import progress_line
from grpo_trainer.monitoring.tail import Tail
from grpo_trainer.wire.rollouts import Group

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

Metrics = dict[str, Any]


class RunDirectory:
    def __init__(self, path: Path, total_steps: int) -> None:
        self.path = path
        self._total_steps = total_steps
        self._metrics = path / "metrics.jsonl"
        self._tail = Tail(self._metrics)

    @contextmanager
    def claimed(self, role: str) -> Iterator[None]:
        """Refuse a folder that holds another run's results, or in which the same role is at work."""
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                fcntl.flock(held.enter_context(open(self.path / f".{role}.lock", "a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another run is writing to {self.path}; choose another --save-path.") from None
            except OSError as error:
                raise UserError(
                    f"Cannot write to {self.path} ({error.strerror}); choose another --save-path."
                ) from None
            if self._metrics.exists() or any(self.path.glob("*step_[0-9]*")):
                raise UserError(f"{self.path} holds an earlier run; choose another --save-path, or remove that folder.")
            yield

    def checkpoint(self, step: int, adapter: bool) -> Path:
        return self.path / f"{'adapter_' if adapter else ''}step_{step}"

    def record_metrics(self, metrics: Metrics) -> None:
        _append(self._metrics, metrics)
        log.info("%s", progress_line(metrics, self._total_steps))

    def record_sample(self, step: int, groups: list[Group]) -> None:
        if group := next((each for each in groups if each.messages), None):
            _append(self.path / "samples.jsonl", {"step": step, "scores": group.scores, "messages": group.messages})

    def new_progress(self) -> list[str]:
        """A line for each whole record that has been added since the last call."""
        return [progress_line(msgspec.json.decode(line), self._total_steps) for line in self._tail.new_lines()]


def _append(path: Path, record: dict[str, Any]) -> None:
    with open(path, "ab") as file:
        file.write(msgspec.json.encode(record | {"format_version": FORMAT_VERSION}) + b"\n")
