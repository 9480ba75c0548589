"""The update protocol: no forward pass sees two versions, and torn weights are never served."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.models import gap
from tests.support.streams import PROMPT, assert_no_mixed_versions, assert_torn_until_mended, update_under_load
from tests.support.training import begin_write, bridge_to, nudge

KILLED_IN_MID_WRITE = """
import os, sys, types
from tests.support.training import begin_write, bridge_to, nudge
with bridge_to(types.SimpleNamespace(model=sys.argv[1], port=int(sys.argv[2]))) as bridge:
    begin_write(bridge)
    nudge(next(bridge.model.module.parameters()))
    os.kill(os.getpid(), 9)
"""


def test_under_load_every_token_comes_from_exactly_one_version_and_no_request_fails(any_server):
    with bridge_to(any_server) as bridge:
        answers, versions = update_under_load(any_server, bridge)
    assert {len(ids) for choices, *_ in answers for ids, _ in choices} == {3, 120}
    assert_no_mixed_versions(answers, versions)


def test_a_request_waits_through_a_pause_and_gets_the_new_version(server):
    with bridge_to(server) as bridge, ThreadPoolExecutor() as pool:
        begin_write(bridge)
        request = pool.submit(server.generate, PROMPT)
        assert not wait([request], timeout=0.5).done
        assert server.request("GET", "/health").ok
        nudge(next(bridge.model.module.parameters()))
        bridge.publish()
        [(ids, logprobs)], reply = request.result()
        assert reply["weight_version"]["number"] == 1
        assert gap(bridge.model.module, PROMPT, ids, logprobs) < 1e-4


def test_an_error_in_mid_write_closes_the_server_until_a_new_trainer_mends_it(server):
    with pytest.raises(MemoryError), bridge_to(server) as bridge:
        begin_write(bridge)
        nudge(next(bridge.model.module.parameters()))
        raise MemoryError
    assert_torn_until_mended(server)


def test_a_trainer_killed_in_mid_write_closes_the_server_until_a_new_one_mends_it(server, pytestconfig):
    command = [sys.executable, "-c", KILLED_IN_MID_WRITE, server.model, str(server.port)]
    assert subprocess.run(command, cwd=pytestconfig.rootpath).returncode == -9
    server.until(lambda: server.get("/v1/weights")["state"] == "torn")
    assert_torn_until_mended(server)


def test_only_the_attached_trainer_may_pause_and_only_a_pause_may_be_published(server):
    with bridge_to(server) as bridge:
        assert server.request("POST", "/v1/weights/pause", {"attempt": "other"}).status_code == 409
        version = {"attempt": bridge.version.attempt, "number": 7}
        assert server.request("POST", "/v1/weights/publish", version).status_code == 409
        assert server.generate(PROMPT)[1]["weight_version"]["number"] == 0
