"""The queue's file: through kills, a full disk, damage and later releases."""

import itertools
import random
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import requests

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.rollout_api.queue import GroupQueue
from grpo_trainer.rollout_api.store import Store
from tests.support.errors import raising
from tests.support.groups import ENV, TRAINER, assert_conserved, group, posted, registration, take
from tests.support.posts import add
from tests.support.roles import ROOT


@pytest.mark.slow
def test_through_fifty_kills_a_trainer_that_acknowledges_gets_every_accepted_group_once_in_order(start):
    api = start("grpo-api").ready()
    api.post("/register", TRAINER | {"batch_size": 2})
    env_ids = [api.post("/register-env", ENV)["env_id"] for _ in range(2)]
    killing, posting, interrupted = threading.Event(), threading.Event(), []
    killing.set(), posting.set()

    def insist(method, path, body):
        for attempt in range(6000):
            try:
                reply = requests.request(method, api.url + path, json=body, timeout=60)
            except requests.RequestException:
                interrupted.extend([path] * (attempt == 0))
                time.sleep(0.01)
            else:
                assert reply.ok, reply.text
                return reply.json()
        raise AssertionError("the API did not come back")

    def produce(env_id):
        """One sends ids, as ours do, and has an episode of three samples. The other is like Atropos's."""
        for count in itertools.count():
            if not killing.is_set():
                return count
            rows = {"tokens": [[1, count]] * 4, "masks": [[-100, count]] * 4, "scores": [1, 0, 1, 1]}
            ours = rows | {"episode_ids": ["a", "b", "a", "a"], "group_id": str(count)}
            insist("POST", "/scored_data", posted(count, env_id=env_id, **ours if env_id else {}))

    def train():
        received = []
        while True:
            drained = not posting.is_set()
            if batch := insist("GET", "/batch", {"step": len(received) + 1})["batch"]:
                assert [len(each["tokens"]) for each in batch] == [4 if batch[0]["env_id"] else 2]
                received += [(each["env_id"], each["tokens"][0][1]) for each in batch]
                insist("POST", "/acknowledge", {"step": len(received)})
            elif drained:
                return received

    with ThreadPoolExecutor() as pool:
        producers, trainer = [pool.submit(produce, env_id) for env_id in env_ids], pool.submit(train)
        try:
            moments = random.Random(0)
            for _ in range(50):
                time.sleep(moments.uniform(0.01, 0.15))
                api.process.kill()
                api.wait()
                api = start("grpo-api", port=api.port).ready()
            killing.clear()
            counts = [each.result() for each in producers]
        finally:
            killing.clear(), posting.clear()
        received = trainer.result()

    print(f"{len(received)} groups; {len(interrupted)} interrupted requests; {api.get('/status')}")
    assert set(interrupted) == {"/scored_data", "/batch", "/acknowledge"}
    for env_id, count in zip(env_ids, counts, strict=True):
        assert [mark for source, mark in received if source == env_id] == list(range(count))
    assert api.get("/status")["trained"] == api.get("/status")["accepted"] == sum(counts) > 50
    assert api.get("/status-env", {"env_id": 1})["current_step"] == sum(counts)
    assert_conserved(api)


def test_a_full_disk_refuses_the_post_and_loses_nothing(store):
    queue = GroupQueue(store, QueueOptions())
    queue.register(registration())
    add(queue, [group(12, group_id="kept")])
    store.value(f"PRAGMA max_page_count = {store.value('PRAGMA page_count')}")
    large = group(12, group_id="large", images="x" * 100_000)
    with raising("write_failed", Refused) as refusal:
        add(queue, [large])
    assert (refusal.value.status, queue.ledger.accepted) == (503, 1)

    store.value("PRAGMA max_page_count = 100000")
    add(queue, [large])
    assert [take(queue)[0].group_id for _ in range(2)] == ["kept", "large"]


def test_space_is_given_back_as_groups_are_consumed(store):
    def on_disk():
        return sum(path.stat().st_size for path in store.path.parent.iterdir())

    queue = GroupQueue(store, QueueOptions())
    queue.register(registration(None))
    for _ in range(400):
        add(queue, [group(12, images="x" * 100_000)])
    full = on_disk()
    while take(queue):
        pass
    assert full > 40e6 > 4 * on_disk()


def test_a_queue_of_format_1_opens_whole(start, tmp_path):
    """The dump was made by the release that introduced the format. It is never edited."""
    (tmp_path / "state").mkdir()
    with closing(sqlite3.connect(tmp_path / "state/queue.sqlite")) as db:
        db.executescript((ROOT / "tests/data").joinpath("queue-format-1.sql").read_text())
    api = start("grpo-api", state_dir="state").ready()
    assert api.get("/info") == {"batch_size": 4, "max_token_len": 16}
    assert api.get("/status-env", {"env_id": 0})["current_step"] == 2
    batches = [api.get("/batch", {"step": step})["batch"] for step in (2, 3)]
    assert [[each["tokens"][0][1] for each in batch] for batch in batches] == [[12, 13], [14, 15]]
    assert (api.get("/status")["accepted"], api.get("/status")["trained"]) == (6, 2)
    assert_conserved(api)


KILLED_IN_MIGRATION = """
import os, sqlite3, sys
from pathlib import Path
from grpo_trainer.rollout_api.store import Store

def connect(*arguments, connect=sqlite3.connect, **options):
    db = connect(*arguments, **options)
    db.execute("PRAGMA cache_size = 1")  # So that changed pages reach the disk before the commit.
    db.set_trace_callback(lambda statement: sys.argv[2] in statement and os.kill(os.getpid(), 9))
    return db

sqlite3.connect = connect
Store(Path(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("statement", "reached"),
    [("ALTER TABLE waiting", 1), ("user_version = 2", 1), ("COMMIT", 1), ("user_version = 3", 2)],
)
def test_the_releases_queue_keeps_every_group_when_its_migration_is_killed(tmp_path, statement, reached):
    def stored():
        with closing(sqlite3.connect(tmp_path / "queue/queue.sqlite")) as db:
            tables = [db.execute(f"SELECT * FROM {each}").fetchall() for each in ("groups", "bodies", "waiting")]
            return db.execute("PRAGMA user_version").fetchone()[0], tables

    with tarfile.open(ROOT / "tests/release/0.1.0/samples.tar.xz") as archive:
        archive.extractall(
            tmp_path, [each for each in archive if each.name.lstrip("./").startswith("queue")], filter="tar"
        )
    version, before = stored()
    assert (version, len(before[0])) == (1, 6)
    assert subprocess.run([sys.executable, "-c", KILLED_IN_MIGRATION, tmp_path / "queue", statement]).returncode == -9
    assert stored() == (reached, before)

    with closing(Store(tmp_path / "queue")) as store:
        assert GroupQueue(store, QueueOptions()).waiting_episodes() == 8
    assert stored() == (3, before)


def set_pragma(path, pragma):
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA {pragma}")


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "malformed"),
        (lambda path: path.write_bytes(b""), "cut to nothing"),
        (lambda path: path.write_text("a,b\n1,2\n" * 100), "not a database"),
        (lambda path: set_pragma(path, "application_id = 7"), "other program"),
        (lambda path: set_pragma(path, "user_version = 4"), "has format 4"),
    ],
    ids=["truncated", "emptied", "text", "foreign", "newer"],
)
def test_a_file_that_cannot_be_read_is_named_and_left_untouched(tmp_path, damage, named):
    Store(tmp_path / "whole").close()
    path = shutil.copytree(tmp_path / "whole", tmp_path / "damaged") / "queue.sqlite"
    damage(path)
    before = path.read_bytes()
    with pytest.raises(UserError, match=f"queue.sqlite.*{named}"):
        Store(path.parent)
    assert path.read_bytes() == before


def test_two_apis_cannot_share_a_state_folder(start):
    start("grpo-api", state_dir="state").ready()
    assert "Another grpo-api is using state" in start("grpo-api", state_dir="state").refusal()
