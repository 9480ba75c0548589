"""Where grpo-data is in its order. A draw is on disk before it is answered."""

import fcntl
import os
import secrets
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import msgspec

from grpo_trainer.errors import Refused, UserError
from grpo_trainer.wire.problems import DataPosition

FORMAT_VERSION = 2
"""Version 1 differs only in its fingerprint, which takes minutes to compute for a large data set."""
FILE_NAME = "cursor.json"
REMEMBERED_REQUESTS = 2048


class Stored(msgspec.Struct):
    """The contents of cursor.json."""

    format_version: int
    fingerprint: str
    """Of the problems, without which an index means nothing."""
    given_seed: int | None
    """That of --seed. A resumed trainer may have brought another."""
    position: DataPosition
    attempts: list[str] = []
    recent: dict[str, int] = {}
    """The index that each of the last requests got."""


class Cursor:
    """Hands out the indices of one order, each once, through any restart."""

    def __init__(
        self, folder: Path, fingerprint: str, given_seed: int | None, released_fingerprint: Callable[[], str]
    ) -> None:
        self._path = folder / FILE_NAME
        seed = secrets.randbits(48) if given_seed is None else given_seed
        self._stored = Stored(FORMAT_VERSION, fingerprint, given_seed, DataPosition("", seed))
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = open(folder / ".lock", "a")  # noqa: SIM115 - held until the process ends.
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._path.exists():
                self._stored = self._read()
        except BlockingIOError:
            raise UserError(
                f"Another grpo-data is using {folder}", "give this one its own --state-dir", code="folder_in_use"
            ) from None
        except (OSError, msgspec.MsgspecError, UnicodeError) as error:
            raise UserError(
                f"Cannot use {self._path} ({error})",
                "move it away, or choose another --state-dir",
                code="cursor_unreadable",
            ) from None
        if self._stored.format_version == 1 and self._stored.fingerprint == released_fingerprint():
            self._stored = msgspec.structs.replace(self._stored, format_version=FORMAT_VERSION, fingerprint=fingerprint)
        if self._stored.fingerprint != fingerprint or given_seed not in (None, self._stored.given_seed):
            raise UserError(
                f"{self._path} belongs to other data, or another --seed",
                "choose another --state-dir",
                code="cursor_of_other_data",
            )
        self._write(self._stored)

    @property
    def seed(self) -> int:
        return self._stored.position.seed

    def start(self, attempt: str, position: DataPosition | None) -> None:
        """A new trainer begins where its checkpoint is, or else at the beginning."""
        if attempt not in self._stored.attempts:
            begun = position or DataPosition("", self.seed)
            attempts = [*self._stored.attempts[-99:], attempt]
            self._write(msgspec.structs.replace(self._stored, position=begun, attempts=attempts, recent={}))

    def draw(self, request_id: str, attempt: str | None) -> int:
        stored = self._stored
        if attempt in stored.attempts[:-1]:
            raise Refused(503, "grpo-data serves a newer trainer", "give each run its own", code="other_trainer")
        if attempt not in (None, *stored.attempts):
            raise Refused(
                409,
                "grpo-data has lost its place",
                "start grpo-env again, which gets it from the rollout API",
                code="cursor_lost",
            )
        if request_id not in stored.recent:
            position = msgspec.structs.replace(stored.position, skipped=list(stored.position.skipped))
            position.mark_trained(index := next(position.remaining()))
            kept = islice(stored.recent.items(), len(stored.recent) >= REMEMBERED_REQUESTS, None)
            self._write(msgspec.structs.replace(stored, position=position, recent={**dict(kept), request_id: index}))
        return self._stored.recent[request_id]

    def _read(self) -> Stored:
        fields = msgspec.json.decode(self._path.read_bytes(), type=dict)
        if (version := fields.get("format_version")) not in (1, FORMAT_VERSION):
            raise UserError(
                f"{self._path} has format {version!r}, and this release reads {FORMAT_VERSION}",
                "upgrade it",
                code="format_too_new",
            )
        return msgspec.convert(fields, Stored)

    def _write(self, stored: Stored) -> None:
        try:
            with open(partial := self._path.with_suffix(".partial"), "wb") as file:
                file.write(msgspec.json.encode(stored))
                file.flush()
                os.fsync(file.fileno())
            partial.rename(self._path)
        except OSError as error:
            raise Refused(
                503, f"Cannot write {self._path} ({error.strerror})", "free some space on its disk", code="write_failed"
            ) from None
        self._stored = stored
