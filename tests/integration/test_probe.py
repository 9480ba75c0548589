"""The log-prob probe: what it waits for, what it catches, and what it lets pass."""

import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from select import select

import msgspec
import pytest
import torch

from grpo_trainer.bridge.trainer import lora
from grpo_trainer.bridge.trainer import servers as link_module
from grpo_trainer.bridge.trainer.probe import ScoreHistory
from grpo_trainer.bridge.trainer.servers import ServerLink, Servers
from grpo_trainer.errors import PeerFailure, UserError
from grpo_trainer.wire.weights import Scoring
from tests.support.errors import raising
from tests.support.learning import config_of, probe_of
from tests.support.models import load
from tests.support.training import begin_write, bridge_to, nudge, update


def servers_of(server, **flags):
    servers = Servers(config_of(vllm_port=server.port, **flags), False)
    servers.lone_link().wait_for(server.model)
    return servers


def alter_replies(monkeypatch, change):
    """Let `change` edit each of the probe's replies on its way to the trainer."""
    score = ServerLink.score

    def altered(link, request):
        change(reply := score(link, request))
        return reply

    monkeypatch.setattr(ServerLink, "score", altered)


def shift(positions, by):
    for position in positions:
        for token in position:
            position[token] += by()


def test_a_model_that_is_offloaded_before_its_first_check_is_scored_ahead(embedded_server):
    model = load(embedded_server.model)
    probe = probe_of(model)
    probe.score_ahead()
    for parameter in model.parameters():
        parameter.data = torch.empty(0)
    assert probe.check(servers_of(embedded_server)) < 1e-4


def test_one_breach_of_the_tolerance_is_asked_about_again_and_a_second_ends_the_run(embedded_server, monkeypatch):
    probe, servers, errors = probe_of(load(embedded_server.model)), servers_of(embedded_server), [1.0, 0.0, 1.0, 1.0]
    alter_replies(monkeypatch, lambda reply: shift(reply.prompt_logprobs[1:2], lambda: errors.pop(0)))
    assert probe.check(servers) < 1e-4
    with raising("probe_failed"):
        probe.check(servers)
    assert errors == []


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_vllm_server_that_scores_rightly_and_decodes_wrongly_is_caught(shared_server, monkeypatch, offloaded):
    server = shared_server("vllm", "llama")
    probe, servers = probe_of(load(server.model)), servers_of(server)

    def check():
        if offloaded:
            probe.score_ahead()
        return probe.check(servers)

    assert max(check(), check()) < 1e-4
    alter_replies(monkeypatch, lambda reply: shift([at for [at] in reply.logprobs[0][1:]], lambda: 0.01))
    if offloaded:  # The tokens of the second asking can be scored only at the next check.
        check()
    with raising("probe_failed", naming=r"differ from the trainer's by 0\.01 "):
        check()


def test_behind_a_full_queue_of_long_answers_the_probe_waits_for_one_free_place_only(server):
    """Both engines compute 256 answers at most at a time. Here one of those ends early, and the rest go on."""
    lengths = [(1, 12), *[(51, 400)] * 5, *[(64, 12)] * 4, *[(64, 400)] * 4]
    with bridge_to(server) as bridge, ExitStack() as held:
        connections = [held.enter_context(closing(HTTPConnection("127.0.0.1", server.port))) for _ in lengths]
        begin_write(bridge)  # The pause lets the whole queue form before any answer ends.
        for connection, (count, length) in zip(connections, lengths, strict=True):
            request = {"prompt": [1, 2, 3], "n": count, "max_tokens": length, "ignore_eos": True}
            connection.request("POST", "/generate", json.dumps(request))
            server.get("/v1/weights")
        assert bridge.publish().probe_gap < 1e-4
        answered = select([each.sock for each in connections], [], [], 0)[0]
        finished = sum(count for each, (count, _) in zip(connections, lengths, strict=True) if each.sock in answered)
    print(f"{server.engine}: {finished} of {sum(count for count, _ in lengths)} answers ended before the probe did")
    assert finished <= 1


def test_the_probe_waits_for_as_long_as_heartbeats_are_answered(embedded_server, monkeypatch):
    monkeypatch.setattr(link_module, "HEARTBEAT_SECONDS", 0.05)
    servers, post = servers_of(embedded_server, sync_timeout=1.5), ServerLink.post

    def score():
        return servers.each(lambda link: link.score(Scoring([1, 2, 3])))[0]

    def slow_to_score(link, path, *arguments, **options):
        if path.endswith("/score"):
            assert options["timeout"] is None
            time.sleep(2)
        return post(link, path, *arguments, **options)

    monkeypatch.setattr(ServerLink, "post", slow_to_score)
    with servers.links[0].attached(), ThreadPoolExecutor() as pool:
        assert len(score().prompt_logprobs) == 3
        embedded_server.process.send_signal(signal.SIGSTOP)
        try:
            with raising("peer_silent", PeerFailure):
                pool.submit(score).result(60)
        finally:
            embedded_server.process.send_signal(signal.SIGCONT)


def take_one_update_and_freeze(server, monkeypatch, dtype, size, jitter):
    """Returns the error that ends the run within three more publishes."""
    random.seed(0)
    torch.manual_seed(0)
    with bridge_to(server, "lora") as bridge:
        alter_replies(monkeypatch, lambda reply: shift(reply.prompt_logprobs[1:], lambda: random.gauss(0, jitter)))
        link = bridge._servers.links[0]
        link.served = msgspec.structs.replace(link.served, dtype=dtype)  # The tolerance follows the server's dtype.
        gap = update(bridge, size).probe_gap
        adapter = {name: each.clone() for name, each in lora.served_tensors(bridge.model.module).items()}
        monkeypatch.setattr(lora, "served_tensors", lambda _: adapter)  # The checksums pass, and the old one serves.
        for publish in range(1, 4):
            try:
                gap = update(bridge, size).probe_gap
            except UserError as error:
                print(f"{server.engine}, {dtype}, jitter {jitter}: publish {publish}, gap before {gap:.2g}: {error}")
                return str(error)
    return "not caught"


@pytest.mark.parametrize(
    ("dtype", "size", "jitter"),
    [("float32", 1e-5, 1e-5), ("bfloat16", 2e-3, 2e-3), ("bfloat16", 1.5e-2, 0.02)],
)
def test_a_server_that_takes_one_update_and_freezes_is_caught_within_three_publishes(
    server, monkeypatch, dtype, size, jitter
):
    """Each gap stays within the tolerance, so only the comparison of the two sides' movements can see it."""
    assert "have stood still for 3 versions" in take_one_update_and_freeze(server, monkeypatch, dtype, size, jitter)


@pytest.fixture
def bfloat16_server(request, start, model_folder):
    flags = {"engine": request.param, "dtype": "bfloat16", "enable_lora": True}
    return start("grpo-serve", model=model_folder("llama"), **flags).ready()


@pytest.mark.slow
@pytest.mark.parametrize("bfloat16_server", ["transformers", "vllm"], indirect=True)
def test_a_real_bfloat16_server_is_let_pass_while_it_follows_and_caught_once_it_freezes(bfloat16_server, monkeypatch):
    for size in (1e-8, 1e-7, 1e-6, 1e-5, 1e-4):
        with bridge_to(bfloat16_server, "lora") as bridge:
            gaps = [update(bridge, size).probe_gap for _ in range(10)]
        print(f"{bfloat16_server.engine}: updates of {size:g} pass, with gaps up to {max(gaps):.2g}")
    for size, jitter in ((2e-3, 0), (1.5e-2, 0.02)):
        with monkeypatch.context() as patches:
            assert "have stood still" in take_one_update_and_freeze(bfloat16_server, patches, "bfloat16", size, jitter)


def test_a_jump_of_the_trainers_scores_alone_does_not_end_a_run_in_bfloat16(embedded_server):
    """An update too small to matter can flip a rounding on the trainer's side only, which moves scores this far."""
    model, servers = load(embedded_server.model), servers_of(embedded_server)
    servers.links[0].served = msgspec.structs.replace(servers.served, dtype="bfloat16")
    probe = probe_of(model)
    probe.check(servers)
    torch.manual_seed(0)
    nudge(model.model.norm.weight, 0.15)
    assert all(0.05 < probe.check(servers) < 0.25 for _ in range(4))


def flipped(flips, tokens):
    """Rounding noise of bfloat16's size, from the first of `flips` expected flips on."""
    first = torch.empty(()).exponential_(flips / tokens)
    return 0.04 * torch.randn(tokens) * (torch.arange(tokens) >= first)


@pytest.mark.parametrize("flips", [0.3, 1, 3, 1000])
def test_roundings_that_flip_on_each_side_by_chance_are_not_taken_for_a_frozen_server(flips):
    torch.manual_seed(0)
    for _ in range(20):
        history = ScoreHistory()
        for _ in range(50):
            history.add(flipped(flips, 22), flipped(flips, 22))
            assert history.missed_movement(tolerance=0.25) is None
