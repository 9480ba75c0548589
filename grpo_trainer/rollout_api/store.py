"""The SQLite file behind the rollout API. Whatever a transaction changes is on disk when it ends, or is undone."""

import fcntl
import hashlib
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from grpo_trainer.errors import Refused, UserError
from grpo_trainer.wire.atropos import Post
from grpo_trainer.wire.problems import DataPosition
from grpo_trainer.wire.rollouts import Registration
from grpo_trainer.wire.ties import TieHistory
from grpo_trainer.wire.weights import WeightVersion

FORMAT_VERSION = 3
APPLICATION_ID = int.from_bytes(b"GRPO")
FILE_NAME = "queue.sqlite"
SLACK_BYTES = 2**22

_IMAGES = """
CREATE TABLE images (reference TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE image_uses (
    reference TEXT NOT NULL,
    queued INTEGER REFERENCES groups ON DELETE CASCADE,
    replay INTEGER REFERENCES replay ON DELETE CASCADE
);
CREATE INDEX uses_by_image ON image_uses (reference);
CREATE INDEX uses_by_group ON image_uses (queued);
CREATE INDEX uses_by_replay ON image_uses (replay);
-- The images that have lost a use, so that no request has to walk them all.
CREATE TABLE released (reference TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TRIGGER use_ended AFTER DELETE ON image_uses
WHEN old.reference NOT IN released BEGIN INSERT INTO released VALUES (old.reference); END;
"""
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE ledger (json BLOB NOT NULL);
INSERT INTO ledger VALUES ('{{}}');
CREATE TABLE environments (id INTEGER PRIMARY KEY, json BLOB NOT NULL);

-- `step` is null while a group waits, and positive while a trainer holds it. A group that is spent waits to be deleted,
-- with its step negated if it was trained on, or else with 0. Bodies lie apart, so that this table stays small.
CREATE TABLE groups (
    id INTEGER PRIMARY KEY, env_id INTEGER NOT NULL, episodes INTEGER NOT NULL, version INTEGER, step INTEGER,
    replayed INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE bodies (id INTEGER PRIMARY KEY REFERENCES groups ON DELETE CASCADE, json BLOB NOT NULL);
CREATE INDEX groups_by_kind ON groups (env_id, episodes, version, id) WHERE step IS NULL;
CREATE INDEX groups_by_version ON groups (version) WHERE step IS NULL;
CREATE INDEX groups_by_step ON groups (step) WHERE step IS NOT NULL;

-- A running count, so that no request has to walk a long queue.
CREATE TABLE waiting (env_id INTEGER, episodes INTEGER, count INTEGER NOT NULL, PRIMARY KEY (env_id, episodes));
CREATE TRIGGER group_added AFTER INSERT ON groups WHEN new.step IS NULL BEGIN
    INSERT INTO waiting VALUES (new.env_id, new.episodes, 1)
    ON CONFLICT (env_id, episodes) DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER group_moved AFTER UPDATE OF step ON groups BEGIN
    UPDATE waiting SET count = count + (new.step IS NULL) - (old.step IS NULL)
    WHERE env_id = old.env_id AND episodes = old.episodes;
END;
CREATE TRIGGER group_removed AFTER DELETE ON groups WHEN old.step IS NULL BEGIN
    UPDATE waiting SET count = count - 1 WHERE env_id = old.env_id AND episodes = old.episodes;
END;

CREATE TABLE receipts (key TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX receipts_by_expiry ON receipts (expires);
CREATE TABLE replay (
    id INTEGER PRIMARY KEY, step INTEGER NOT NULL, episodes INTEGER NOT NULL, reward REAL NOT NULL,
    advantage REAL NOT NULL, json BLOB NOT NULL
);
{_IMAGES}
COMMIT;
"""
ID_SECONDS = 3600.0
CONTENT_SECONDS = 30.0
"""Atropos's clients send no id, and retry within seconds. Later, an equal group is taken to be a new one."""


# Format 1 counted a group's sequences. It had no episode_ids, so each of them was an episode.
_MIGRATION_FROM_1 = """
BEGIN IMMEDIATE;
ALTER TABLE groups RENAME COLUMN size TO episodes;
ALTER TABLE waiting RENAME COLUMN size TO episodes;
ALTER TABLE replay RENAME COLUMN size TO episodes;
PRAGMA user_version = 2;
COMMIT;
"""
_MIGRATIONS = {1: _MIGRATION_FROM_1, 2: f"BEGIN IMMEDIATE; {_IMAGES} PRAGMA user_version = 3; COMMIT;"}


class Ledger(msgspec.Struct):
    """The queue's scalar state: the run, its step and version, and the counts. It is written with every transaction."""

    run: Registration | None = None
    finished: bool = False
    version: WeightVersion | None = None
    step: int = 0
    """The last batch that was handed out."""
    published_step: int = 0
    accepted: int = 0
    trained: int = 0
    dropped: dict[str, int] = {}
    estimated: int = 0
    duplicates: int = 0
    replayed: int = 0
    replay_credit: float = 0.0
    """Episodes of replay that earlier batches were due, but had no whole group for."""
    environments_registered: int = 0
    data_positions: list[DataPosition] = []
    """The data position after the last accepted group, so that an environment that restarts repeats nothing."""
    tie_histories: dict[str, TieHistory] = {}
    """Likewise up to the last accepted group."""


class Store:
    """The queue's file, which one process holds at a time."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = open(folder / ".lock", "a")  # noqa: SIM115 - held until close().
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._open()
        except BlockingIOError:
            raise UserError(
                f"Another grpo-api is using {folder}", "give this one its own --state-dir", code="folder_in_use"
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot use {folder} ({error.strerror})", "choose another --state-dir", code="folder_unusable"
            ) from None
        except (sqlite3.DatabaseError, msgspec.MsgspecError) as error:
            raise UserError(
                f"Cannot read {self.path} ({error})",
                "move it away, or choose another --state-dir",
                code="queue_unreadable",
            ) from None

    def close(self) -> None:
        self._db.close()
        self._lock.close()

    def execute(self, sql: str, *values: Any) -> sqlite3.Cursor:
        return self._db.execute(sql, values)

    def value(self, sql: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.execute(sql, *values).fetchall()
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self) -> Iterator[Ledger]:
        try:
            self.execute("BEGIN IMMEDIATE")
            yield self.ledger
            self.execute("UPDATE ledger SET json = ?", msgspec.json.encode(self.ledger))
            self.execute("COMMIT")
        except BaseException as error:
            self._db.rollback()
            self._read_ledger()
            if isinstance(error, sqlite3.OperationalError):
                raise Refused(
                    503, f"Cannot write to {self.path} ({error})", "free some space on its disk", code="write_failed"
                ) from None
            raise

    def shrink(self) -> None:
        """Give deleted groups' space back. SQLite does so only at a checkpoint, which deleting seldom sets off."""
        used_bytes = self.value("PRAGMA page_count") * self.value("PRAGMA page_size")
        if self.path.stat().st_size > used_bytes + SLACK_BYTES:
            with suppress(sqlite3.OperationalError):  # The disk is full, which the next post will say.
                self.value("PRAGMA wal_checkpoint")

    def erase(self) -> None:
        """Forget everything. The groups are left as spent, for the queue to sweep."""
        with self.transaction():
            self.execute("UPDATE groups SET step = 0")
            for table in ("waiting", "environments", "receipts", "replay", "images"):
                self.execute(f"DELETE FROM {table}")
            self.ledger = Ledger()

    def _open(self) -> None:
        # SQLite takes an empty file for a new one. The lock's size says whether this one has ever held a queue.
        if not self.path.exists():
            self._lock.truncate(0)
        elif self.path.stat().st_size == 0 and Path(self._lock.name).stat().st_size:
            raise sqlite3.DatabaseError("it has been cut to nothing")
        self._db = sqlite3.connect(self.path, isolation_level=None)
        self.execute("PRAGMA foreign_keys = ON")
        self.execute("PRAGMA synchronous = FULL")
        self.value("PRAGMA secure_delete = FAST")  # Some builds would write zeros over every consumed group.
        if self.value("SELECT count(*) FROM sqlite_master") == 0:
            self.execute("PRAGMA auto_vacuum = FULL")  # The file shrinks as groups are consumed.
            self._db.executescript(_SCHEMA)
        if self.value("PRAGMA application_id") != APPLICATION_ID:
            raise sqlite3.DatabaseError("it is some other program's database")
        while migration := _MIGRATIONS.get(self.value("PRAGMA user_version")):
            self._db.executescript(migration)
        if (version := self.value("PRAGMA user_version")) != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format {version}, and this release reads {FORMAT_VERSION}",
                "upgrade it",
                code="format_too_new",
            )
        self._read_ledger()
        self._lock.truncate(1)
        self.value("PRAGMA journal_mode = WAL")
        self.value(f"PRAGMA journal_size_limit = {SLACK_BYTES}")

    def _read_ledger(self) -> None:
        self.ledger = msgspec.json.decode(self.value("SELECT json FROM ledger") or b"", type=Ledger)


class Deduplicator:
    """Remembers recent posts, so that a retry is stored once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        with store.transaction():  # A client has been retrying for as long as we were down.
            store.execute("UPDATE receipts SET expires = max(expires, ?)", time.time() + CONTENT_SECONDS)

    def first_arrivals(self, posts: list[Post]) -> list[Post]:
        """Note the groups of one request, inside its transaction, and return those that are no retry."""
        now, fresh = time.time(), []
        equals: Counter[str] = Counter()
        self._store.execute("DELETE FROM receipts WHERE expires < ?", now)
        for post in posts:
            group = post.group
            if group.group_id is not None:
                key, seconds = _id_key(group.env_id, group.group_id), ID_SECONDS
            else:
                digest = hashlib.blake2b(post.encode(), digest_size=16).hexdigest()
                equals[digest] += 1  # Equal groups in one list are no retries of each other.
                key, seconds = f"{digest}:{equals[digest]}", CONTENT_SECONDS
            if self._store.execute("INSERT OR IGNORE INTO receipts VALUES (?, ?)", key, now + seconds).rowcount:
                fresh.append(post)
        return fresh

    def has_id(self, env_id: int, group_id: str) -> bool:
        return bool(self._store.value("SELECT 1 FROM receipts WHERE key = ?", _id_key(env_id, group_id)))

    def clear(self) -> None:
        self._store.execute("DELETE FROM receipts")


def _id_key(env_id: int | None, group_id: str) -> str:
    return f"id:{env_id}:{group_id}"
