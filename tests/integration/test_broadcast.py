"""Transfers: how they are cut and summed, how they fail, and how a server is mended."""

import logging
import subprocess
import sys
import threading
import time

import pytest
import torch

from grpo_trainer.bridge.common.transport import Collective
from grpo_trainer.bridge.trainer import broadcast as sender
from grpo_trainer.errors import Refused, UserError
from tests.support.errors import raising
from tests.support.models import gap, load
from tests.support.streams import PROMPT, assert_no_mixed_versions, assert_torn_until_mended, update_under_load
from tests.support.training import bridge_to, start_trainer, update

ENGINES = ["transformers", "vllm"]
KILLED_IN_MID_TRANSFER = """
import itertools, os, sys, types
from grpo_trainer.bridge.trainer.broadcast import BucketPacker
from tests.support.training import bridge_to, update
with bridge_to(types.SimpleNamespace(model=sys.argv[1], port=int(sys.argv[2])), "broadcast") as bridge:
    packed, count = BucketPacker.pack, itertools.count()
    BucketPacker.pack = lambda *arguments: os.kill(os.getpid(), 9) if next(count) == 6 else packed(*arguments)
    update(bridge)
"""


def test_under_load_no_token_comes_from_a_half_received_update(server):
    with bridge_to(server, "broadcast") as bridge:
        assert_no_mixed_versions(*update_under_load(server, bridge))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_log_says_when_each_thread_and_group_is_up(faulty_server, engine):
    server = faulty_server(engine)
    with bridge_to(server, "broadcast") as bridge:
        count = len(list(bridge.model.module.parameters()))
    for rank in range(workers := 2 if engine == "vllm" else 1):
        assert f"worker {rank}: the weight-updater thread is up" in server.output
        assert f"group is up, as rank {rank + 1} of {workers + 1}; {count} parameters are mapped" in server.output


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("fault", "named"),
    [("error", "the test's own fault"), ("stall", "waited 3 s for a bucket"), ("skip", r"model\.layers\.0\.")],
)
def test_a_failing_receiver_ends_the_update_with_its_cause_and_is_mended(faulty_server, engine, fault, named):
    server = faulty_server(engine)
    with pytest.raises((Refused, UserError), match=named), bridge_to(server, "broadcast", sync_timeout=3) as bridge:
        server.fault.write_text(fault)
        update(bridge)
    server.fault.unlink()
    assert server.get("/v1/weights")["weight_version"]["number"] == 0
    assert_torn_until_mended(server, "broadcast")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_trainer_killed_in_mid_transfer_leaves_a_closed_server_to_the_next(faulty_server, engine, pytestconfig):
    server = faulty_server(engine)
    command = [sys.executable, "-c", KILLED_IN_MID_TRANSFER, server.model, str(server.port)]
    assert subprocess.run(command, cwd=pytestconfig.rootpath).returncode == -9
    server.until(lambda: server.get("/v1/weights")["state"] == "torn")
    assert_torn_until_mended(server, "broadcast")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"world_size": 3}, "world_size 2"),
        ({"backend": "nccl"}, "server is on a CPU and the trainer on a GPU"),
        ({"names": ["lost"]}, "has no place for lost"),
        ({}, "lacks model.embed_tokens.weight"),
    ],
)
def test_what_would_hang_a_collective_is_refused_before_it(server, change, named):
    group = {"master_address": "127.0.0.1", "master_port": server.port, "world_size": 2, "backend": "gloo"}
    tensors = {"names": ["model.norm.weight"], "dtypes": ["float32"], "shapes": [[128]]}
    with bridge_to(server) as bridge:
        body = {"attempt": bridge.version.attempt} | group | tensors | change
        reply = server.request("POST", "/init_weight_update_communicator", body)
    assert (reply.status_code, named in reply.text) == (422, True), reply.text


def test_a_first_broadcast_that_blocks_its_caller_ends_at_the_deadline(embedded_server, monkeypatch):
    """So NCCL does while it connects to a peer that has failed."""
    released = threading.Event()
    monkeypatch.setattr(Collective, "start", lambda *_: released.wait(30))
    monkeypatch.setattr(sender, "EXPLANATION_SECONDS", 0)
    try:
        with (
            raising(
                "transfer_failed", (Refused, UserError), naming=r"waited 1 s for (the group's connections|a bucket)"
            ),
            bridge_to(embedded_server, "broadcast", sync_timeout=1),
        ):
            pass
    finally:
        released.set()
    assert embedded_server.get("/v1/weights")["state"] == "serving"  # It came before the pause.


def test_shared_vllm_alone_picks_a_bridge_and_says_why(shared_server, faulty_server, caplog):
    caplog.set_level(logging.INFO)
    for server, copies, said in (
        (shared_server("vllm", "llama"), False, "chose single-copy, as the trainer and the server are both on"),
        (
            faulty_server("vllm"),
            True,
            "chose broadcast, as the trainer is on cpu, and the server's workers on cpu, cpu",
        ),
    ):
        with bridge_to(server, "auto") as bridge:
            assert (update(bridge).sent_bytes > 0, said in caplog.text) == (copies, True)


def test_the_manuals_own_trainer_drives_the_server(server, pytestconfig):
    code = (pytestconfig.rootpath / "docs/server-routes.md").read_text().split("```python")[1].split("```")[0]
    model = load(server.model)
    with torch.no_grad():
        model.model.norm.weight.mul_(1.5)
    exec(code.replace("http://127.0.0.1:9001", server.url), {"model": model})
    [(ids, logprobs)], _ = server.generate(PROMPT)
    assert gap(model, PROMPT, ids, logprobs) < 1e-4 < gap(load(server.model), PROMPT, ids, logprobs)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def test_a_receiver_that_dies_ends_the_trainer(faulty_server, engine, start, api):
    server = faulty_server(engine)
    server.fault.write_text("die")
    trainer = start_trainer(start, server, api.url, "broadcast", sync_timeout=20)
    trainer.until_it_says("group is up")
    began = time.monotonic()
    message = trainer.refusal()
    assert time.monotonic() - began < 20, "it waited for the deadline"
    assert "see its log" in message or "its log has the cause" in message
    assert server.wait(30) == (75 if engine == "vllm" else -9)  # The embedded engine's worker is the server itself.
    server.stop()
