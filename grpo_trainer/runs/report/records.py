"""Reads a run directory as it stands: still growing, or left by a crash."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from grpo_trainer.config import files
from grpo_trainer.config.yaml_text import read_yaml
from grpo_trainer.errors import UserError, listed
from grpo_trainer.runs import directory
from grpo_trainer.runs.evaluations import run_verdict
from grpo_trainer.runs.progress import is_evaluation, is_supervised
from grpo_trainer.runs.verdict import Verdict

Record = dict[str, Any]
METRICS = "metrics.jsonl"
_LARGEST_FIGURE = 1e100  # Past it, sums and axes overflow.


@dataclass
class Run:
    """What could be read of a run directory."""

    path: Path
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    steps: list[Record] = field(default_factory=list)
    evaluations: list[Record] = field(default_factory=list)
    """Both are in the order of their steps, and hold only finite numbers, and `train/skipped`."""
    damage: list[str] = field(default_factory=list)
    """What could not be read, in words."""
    last_written: datetime | None = None

    @cached_property
    def verdict(self) -> Verdict:
        return run_verdict(self.path)

    @property
    def last_step(self) -> int:
        return self.steps[-1]["step"] if self.steps else 0

    @property
    def planned_steps(self) -> int | None:
        planned = self.settings.get("training_steps")
        return planned if isinstance(planned, int) else None

    @property
    def is_supervised(self) -> bool:
        return any(map(is_supervised, self.steps[:1]))

    def series(self, key: str) -> list[tuple[int, float]]:
        records = self.evaluations if key.startswith("eval/") else self.steps
        return [(each["step"], each[key]) for each in records if key in each]

    def values(self, key: str) -> list[float]:
        return [value for _, value in self.series(key)]

    def keys_under(self, prefix: str) -> list[str]:
        return sorted({key for each in (*self.steps, *self.evaluations) for key in each if key.startswith(prefix)})


def read_run(path: Path, name: str) -> Run:
    if not _is_run(path):
        if within := [str(each) for each in sorted(path.glob("*")) if _is_run(each)]:
            raise UserError(
                f"{path} is no run directory", f"name the runs in it, such as {listed(within)}", code="not_a_run"
            )
        cause = f"{path} holds no {METRICS}" if path.is_dir() else f"There is no folder {path}"
        raise UserError(cause, "name the directory that the run had as --save-path", code="not_a_run")
    run = Run(path, name)
    _read_settings(run)
    if (path / METRICS).exists():
        _read_metrics(run)
    return run


def decode_record(line: bytes, path: Path) -> Record | None:
    """None if it is damaged."""
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    _require_version(path, record, directory.FORMAT_VERSION)
    return record if type(record.get("step")) is int and is_figure(record["step"]) else None


def is_figure(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST_FIGURE


def _is_run(path: Path) -> bool:
    return any((path / name).is_file() for name in (METRICS, *files.STORED_CONFIGS.values()))


def _read_metrics(run: Run) -> None:
    path, damaged = run.path / METRICS, []
    steps: dict[int, Record] = {}
    evaluations: dict[int, Record] = {}
    for number, line in _numbered_lines(path):
        if (record := decode_record(line, path)) is not None:
            kept = {sys.intern(key): value for key, value in record.items() if is_figure(value)}
            if isinstance(skipped := record.get("train/skipped"), str):
                kept["train/skipped"] = skipped
            (evaluations if is_evaluation(record) else steps)[record["step"]] = kept
        elif line.endswith(b"\n"):  # Else it is being written, or was when the run ended.
            damaged.append(str(number))
    run.steps, run.evaluations = ([found[step] for step in sorted(found)] for found in (steps, evaluations))
    run.last_written = datetime.fromtimestamp(path.stat().st_mtime).astimezone()
    if damaged:
        run.damage.append(f"Some lines of {METRICS} are no UTF-8 JSON record, and are left out: {listed(damaged)}.")


def _numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with open(path, "rb") as file:
        lines = (line for each in file for line in each.splitlines(keepends=True))
        yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _read_settings(run: Run) -> None:
    """grpo-run's config has all that grpo-train's has."""
    if path := next(filter(Path.is_file, (run.path / name for name in files.STORED_CONFIGS.values())), None):
        try:
            read_yaml(path)  # It refuses what is too deep or too large.
            settings = yaml.safe_load(path.read_bytes())
        except (UserError, yaml.YAMLError, ValueError):
            settings = None
        if isinstance(settings, dict):
            _require_version(path, settings, files.FORMAT_VERSION)
            run.settings = {str(key): value for key, value in settings.items() if key != "format_version"}
        else:
            run.damage.append(f"{path.name} is damaged, so the settings are not shown.")


def _require_version(path: Path, record: Record, readable: int) -> None:
    if (version := str(record.get("format_version", readable))) != str(readable):
        raise UserError(
            f"{path} has format_version {version:.20}, and this release reads {readable}",
            "upgrade grpo-trainer",
            code="format_too_new",
        )
