"""Remembers recent posts, so that a retry is stored once."""

import hashlib
import time
from collections import Counter

from grpo_trainer.api.posts import Post
from grpo_trainer.api.store import Store

ID_SECONDS = 3600.0
CONTENT_SECONDS = 30.0
"""Atropos's clients send no id, and retry within seconds. Later, an equal group is taken to be a new one."""


class Receipts:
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
