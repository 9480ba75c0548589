"""The run directory (--save-path), and the records that grow in it."""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from grpo_trainer.config.files import STORED_CONFIGS, is_resolved
from grpo_trainer.config.roles import RunConfig, TrainConfig
from grpo_trainer.config.training import NEWEST
from grpo_trainer.errors import UserError
from grpo_trainer.runs.checkpoints import Checkpoint, read_checkpoint
from grpo_trainer.runs.progress import progress_line
from grpo_trainer.wire.episodes import Group

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
Metrics = dict[str, Any]


class RunDirectory:
    """A run's files: its records, its checkpoints, and the lock that keeps a second run out."""

    def __init__(self, config: TrainConfig | RunConfig) -> None:
        self._config = config
        self.path = config.records.save_path
        self.metrics_path = self.path / "metrics.jsonl"
        self._samples_path = self.path / "samples.jsonl"

    @contextmanager
    def claimed(self, role: str) -> Iterator[Checkpoint | None]:
        """Yields the checkpoint to resume from. Refuses another run's folder, or one where the same role is at work."""
        with ExitStack() as held:
            try:
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                fcntl.flock(held.enter_context(open(self.path / f".{role}.lock", "a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"Another run is writing to {self.path}", "choose another --save-path", code="folder_in_use"
                ) from None
            except OSError as error:
                raise UserError(
                    f"Cannot write to {self.path} ({error.strerror})",
                    "choose another --save-path",
                    code="folder_unusable",
                ) from None
            for path in (self.path / name for name in STORED_CONFIGS.values()):
                if path.exists() and not is_resolved(path):
                    raise UserError(
                        f"The run would overwrite your {path}", "choose another --save-path", code="would_overwrite"
                    )
            self._keep_private()
            yield self.starting_point(self._config.records.resume)

    def checkpoint(self, step: int) -> Path:
        return self.path / f"{'adapter_' if self._config.uses_lora else ''}step_{step}"

    def rewind(self, step: int) -> None:
        """Move the records of later steps, which will be trained again, to a file of their own."""
        for unfinished in (*self.path.glob(".*step_*.partial"), *self.path.glob(".*step_*.pruned")):
            _remove(unfinished)
        for path in filter(Path.exists, (self.metrics_path, self._samples_path)):
            lines = path.read_bytes().splitlines(keepends=True)
            kept = len(lines)
            while kept and not _is_record_until(step, lines[kept - 1]):
                kept -= 1
            if kept < len(lines):
                _append_line(path.with_suffix(".abandoned.jsonl"), b"".join(lines[kept:]).rstrip(b"\n"))
                os.truncate(path, sum(map(len, lines[:kept])))

    def prune_checkpoints(self) -> None:
        keep = self._config.records.keep_checkpoints
        for folder in self._checkpoints()[:-keep] if keep else ():
            _remove(folder)

    def has_evaluation(self, step: int) -> bool:
        """True if the last record is this step's evaluation."""
        lines = self.metrics_path.read_bytes().splitlines()[-1:] if self.metrics_path.exists() else []
        return any(each["step"] == step and "eval/accuracy" in each for each in map(msgspec.json.decode, lines))

    def record_metrics(self, metrics: Metrics) -> None:
        _append(self.metrics_path, metrics)
        log.info("%s", progress_line(metrics, self._config.training_steps))

    def flush(self) -> None:
        """Before a checkpoint, which must not outlive the records of its steps."""
        with suppress(FileNotFoundError), open(self.metrics_path, "rb") as file:
            os.fsync(file.fileno())

    def record_sample(self, step: int, groups: list[Group]) -> None:
        """Add the step's first group that has messages to samples.jsonl."""
        if group := next((each for each in groups if any(episode.messages for episode in each.episodes)), None):
            chats = [episode.messages for episode in group.episodes]
            record = {"step": step, "scores": group.rewards, "messages": chats}
            notes = {
                "unscored": [not episode.scored for episode in group.episodes],
                "failures": [episode.failure or episode.grader_error for episode in group.episodes],
                "logged": [episode.logged for episode in group.episodes],
            }
            _append(self._samples_path, record | {name: values for name, values in notes.items() if any(values)})

    def _keep_private(self) -> None:
        """A folder that holds other things may be open on purpose."""
        if self.path.stat().st_mode & 0o077:
            with suppress(OSError):
                if all(each.name.startswith((".run.", ".train.", "logs", "queue")) for each in self.path.iterdir()):
                    return self.path.chmod(0o700)
            log.warning("other users can read the prompts and weights in %s; chmod 700 would close it", self.path)

    def _checkpoints(self) -> list[Path]:
        """The oldest first."""
        named = [each for each in self.path.iterdir() if re.fullmatch(r"(adapter_)?step_\d+", each.name)]
        return sorted(named, key=lambda each: int(each.name.rpartition("_")[2]))

    def starting_point(self, resume: str | None) -> Checkpoint | None:
        own, note = self._checkpoints(), self.path / ".branched_from"
        origin = Path(note.read_text()) if note.exists() else None
        given = None if resume in (None, NEWEST) else Path(str(resume)).resolve()
        if resume == NEWEST or (given and given in (origin, *(each.resolve() for each in own[-1:]))):
            folder = own[-1] if own else origin
            return read_checkpoint(folder, self._config) if folder else None
        checkpoint = read_checkpoint(given, self._config) if given else None
        if own or self.metrics_path.exists():
            raise UserError(
                f"{self.path} holds an earlier run",
                "choose another --save-path, or to go on from its newest checkpoint, pass --resume alone",
                code="earlier_run",
            )
        note.unlink(missing_ok=True)
        if given:
            note.write_text(str(given))
        return checkpoint


def _remove(folder: Path) -> None:
    """It is renamed first, so that there is never half a checkpoint. Of a link, only the link goes."""
    try:
        if folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(
                folder if folder.name.startswith(".") else folder.rename(folder.with_name(f".{folder.name}.pruned"))
            )
    except OSError as error:
        log.warning("cannot remove %s (%s)", folder, error.strerror)


def _is_record_until(step: int, line: bytes) -> bool:
    """A crash can leave half a line. Nothing of step 0 is kept, as no checkpoint vouches for it."""
    try:
        return line.endswith(b"\n") and step > 0 and msgspec.json.decode(line)["step"] <= step
    except (msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError):
        return False


def _append(path: Path, record: dict[str, Any]) -> None:
    _append_line(path, msgspec.json.encode(record | {"format_version": FORMAT_VERSION}))


def _append_line(path: Path, line: bytes) -> None:
    try:
        with open(path, "ab") as file:
            file.write(line + b"\n")
    except OSError as error:
        raise UserError(
            f"Cannot write to {path} ({error.strerror})", "make room, and pass --resume", code="write_failed"
        ) from None
