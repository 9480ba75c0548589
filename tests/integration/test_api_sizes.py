"""grpo-api with large batches, and crowds of callers."""

import json
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
import requests

from grpo_trainer.net.crowds import BODIES_AT_ONCE, SPARE_FILES
from grpo_trainer.net.waiting import FOR_EVER
from grpo_trainer.rollout_api.service import PAGE_BYTES
from grpo_trainer.runs.checkpoints import Progress
from grpo_trainer.trainer.sources import open_source
from grpo_trainer.wire.weights import WeightVersion
from tests.support.groups import ENV, TRAINER, assert_conserved, posted
from tests.support.learning import config_of
from tests.support.roles import Service

VERSION = WeightVersion("a", 0)


@pytest.fixture(scope="module")
def shared_api(tmp_path_factory):
    api = Service(tmp_path_factory.mktemp("api"), "grpo-api", state_dir="state").ready()
    yield api
    api.stop()


@pytest.fixture
def api(shared_api):
    shared_api.request("GET", "/reset_data")
    yield shared_api
    assert "Traceback" not in shared_api.output


def large(mark, text_bytes=PAGE_BYTES // 2):
    return posted(mark, messages=[[{"role": "user", "content": "a" * text_bytes}]])


def marks(batch):
    return [each["tokens"][0][1] for each in batch]


def source_for(api, groups):
    config = config_of(atropos_url=api.url, batch_size=2, gradient_accumulation_steps=groups)
    source = open_source(config, FOR_EVER)
    progress = Progress(format_version=0, base_model="", base_fingerprint="", settings={}, seed=0, run_id="")
    source.register(progress, VERSION, 100)
    return source


def first_ids(groups):
    return [group.episodes[0].samples[0].tokens[1] for group in groups]


@pytest.mark.parametrize("groups", [4, 5])  # The last page is empty, or it is not.
def test_our_trainer_gets_a_batch_of_several_pages_whole_and_in_order(api, groups):
    source = source_for(api, groups)
    api.post("/scored_data_list", [large(mark) for mark in range(groups + 1)])
    assert first_ids(source.next_batch(1)) == first_ids(source.next_batch(1)) == list(range(groups))
    page = api.get("/batch", {"step": 1, "start": 1})
    assert (marks(page["batch"]), page["next_start"]) == ([1, 2], 3)
    source.acknowledge(1, VERSION)
    assert [api.get("/status")[key] for key in ("trained", "queued")] == [groups, 1]
    assert [api.request("GET", f"/batch?{query}").status_code for query in ("step=1&start=2", "start=0")] == [409, 422]


def test_a_restart_of_the_api_between_two_pages_changes_nothing(start):
    api = start("grpo-api").ready()
    source = source_for(api, 5)
    api.post("/scored_data_list", [large(mark) for mark in range(5)])
    groups = source._fetch(1)
    first = next(groups)
    api.process.kill()
    api.wait()
    start("grpo-api", port=api.port)
    assert [each.tokens[0][1] for each in (first, *groups)] == list(range(5))


def begun_batch(api):
    """A reply that is far larger than a socket's buffers, and that nobody reads yet."""
    api.post("/register", TRAINER | {"batch_size": 24})
    api.post("/scored_data_list", [large(mark, 2**21) for mark in range(12)])
    return requests.get(f"{api.url}/batch", stream=True, timeout=60)


def stored_bytes(api):
    return sum(path.stat().st_size for path in (api.log_path.parent / "state").iterdir())


def test_a_slow_reader_holds_nobody_up_and_gets_its_whole_batch_after_the_next_has_been_taken(api):
    reply = begun_batch(api)
    api.post("/scored_data_list", [posted(mark) for mark in range(12, 24)])
    assert marks(api.get("/batch")["batch"]) == list(range(12, 24))
    assert api.get("/status")["trained"] == 24
    assert (list(reply.json()), marks(reply.json()["batch"])) == (["batch"], list(range(12)))
    assert stored_bytes(api) < 2**24


def test_the_batch_of_a_reader_that_hangs_up_counts_as_trained_and_is_deleted(api):
    begun_batch(api).close()
    api.until(lambda: api.get("/batch")["batch"] is None and stored_bytes(api) < 2**24)
    assert api.get("/status")["trained"] == 12
    assert_conserved(api)


def test_a_reply_that_a_reset_cuts_short_does_not_pass_for_a_whole_one(api):
    reply = begun_batch(api)
    api.request("GET", "/reset_data")
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        reply.json()


def test_large_posts_wait_their_turn_while_small_requests_pass(api):
    body = json.dumps(large(1)).encode()
    with ThreadPoolExecutor(1) as thread, ExitStack() as slow_posters:
        for _ in range(BODIES_AT_ONCE):
            connection = slow_posters.enter_context(closing(HTTPConnection("127.0.0.1", api.port)))
            connection.request("POST", "/scored_data", body[:-1], {"Content-Length": str(len(body))})
        api.post("/scored_data", posted())
        waiting = thread.submit(api.post, "/scored_data", large(2))
        with pytest.raises(TimeoutError):
            waiting.result(0.5)
        assert api.get("/status")["accepted"] == 1
    assert (waiting.result(), api.get("/status")["accepted"]) == ({"status": "received"}, 2)


def test_connections_beyond_the_limit_are_refused_clearly_and_the_api_goes_on(start):
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    api = start("grpo-api").ready()
    resource.prlimit(api.process.pid, resource.RLIMIT_NOFILE, (SPARE_FILES + 50, files[1]))
    with requests.Session() as earlier, ExitStack() as crowd:
        earlier.get(f"{api.url}/health")
        for _ in range(200):
            crowd.enter_context(socket.create_connection(("127.0.0.1", api.port)))
        for reply in (api.request("GET", "/health"), api.request("POST", "/scored_data", large(1))):
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "too_many_connections")
        assert earlier.post(f"{api.url}/scored_data", json=posted()).ok
    api.until(lambda: api.request("GET", "/health").ok)
    assert "Traceback" not in api.output


def test_a_clients_text_puts_no_control_character_in_the_status(api):
    name = "é\x1b[2J\n\x7f\x9b\u202e"
    api.post("/register", TRAINER | {"weight_version": {"attempt": name, "number": 0}})
    api.post("/register-env", ENV | {"desired_name": name})
    reply = api.request("GET", "/status")
    assert re.fullmatch(b"[ -~]+", reply.content) and reply.json()["environments"] == [f"{name}_0"]
