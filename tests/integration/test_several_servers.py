"""Several servers: routed, updated, lost and found again."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from grpo_trainer.bridge.trainer.servers import ServerLink
from grpo_trainer.trainer.loop import train_steps
from tests.e2e.test_conformance import assert_serves
from tests.support.chaos import assert_whole, role_of, steps_done
from tests.support.models import gap, load
from tests.support.ranks import bytes_held
from tests.support.roles import Server, read_metrics
from tests.support.streams import PROMPT
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS, bridge_to, start_env, training, update

pytestmark = pytest.mark.xdist_group("servers")


@pytest.fixture(scope="module")
def second_server(tmp_path_factory, model_folder):
    server = Server(tmp_path_factory.mktemp("second"), model_folder("llama"), "transformers")
    yield server
    server.stop()


@pytest.fixture
def pair(second_server, embedded_server):
    with bridge_to(second_server.ready("/v1/weights")), bridge_to(embedded_server):
        return embedded_server, second_server


def urls(servers):
    return tuple(each.url for each in servers)


def router_for(start, servers, **flags):
    router = start("grpo-router", vllm_urls=",".join(urls(servers)), **flags).ready()
    router.until(lambda: router.get("/health")["serving"] == len(servers))
    return router


def answered_by(router, prompt):
    before = router.get("/health")["answered"]
    router.post("/generate", {"prompt": prompt, "max_tokens": 1})
    [server] = [at for at, count in enumerate(router.get("/health")["answered"]) if count > before[at]]
    return server


@contextmanager
def suspended(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_the_router_spreads_load_follows_the_cache_and_outlives_a_hang(pair, start):
    router, prompts = router_for(start, pair, request_timeout=3), [[at] * 40 for at in (11, 22, 33, 44, 55, 66)]
    request = {"max_tokens": 60, "ignore_eos": True, "seed": 1, "n": 2}
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda each: router.post("/generate", {"prompt": each, **request}), prompts))
    assert replies[0]["token_ids"] == pair[0].post("/generate", {"prompt": prompts[0], **request})["token_ids"]
    first_homes, homes = router.get("/health")["answered"], [answered_by(router, each) for each in prompts]
    assert min(first_homes) > 0 and homes == [answered_by(router, each) for each in prompts]  # Each keeps its server.

    assert router.request("POST", "/generate", {"prompt": [10**6]}).status_code == 400
    assert router.request("POST", "/v1/weights/pause", {"attempt": "a"}).status_code == 404
    with suspended(pair[homes[0]]):
        assert answered_by(router, prompts[0]) == 1 - homes[0]


def test_a_server_does_not_answer_from_weights_older_than_asked_for(embedded_server):
    with bridge_to(embedded_server) as bridge:
        update(bridge)
        for attempt, number, status in (
            (bridge.version.attempt, 1, 200),
            (bridge.version.attempt, 2, 503),
            ("b", 0, 503),
        ):
            request = {"prompt": [1], "max_tokens": 1, "oldest_version": {"attempt": attempt, "number": number}}
            assert embedded_server.request("POST", "/generate", request).status_code == status


@pytest.mark.parametrize("kind", ["broadcast", "lora"])
def test_a_server_that_hangs_is_dropped_and_synced_when_it_wakes(pair, kind):
    with bridge_to(pair[0], kind, vllm_urls=urls(pair), sync_timeout=3) as bridge:
        with suspended(pair[0]):
            update(bridge)
            assert pair[1].generate(PROMPT)[1]["weight_version"]["number"] == 1
        update(bridge)
        pair[0].until(lambda: bridge.check() or len(bridge._servers.links) == 2)
        for server in pair:
            [(ids, logprobs)], reply = server.generate(PROMPT)
            assert reply["weight_version"]["number"] == 2 and gap(bridge.model.module, PROMPT, ids, logprobs) < 1e-4


def test_a_server_may_join_late(pair, start, unstarted_server, monkeypatch):
    monkeypatch.setenv("NUM_INFERENCE_NODES", "1")
    late = unstarted_server("transformers", "llama")
    with bridge_to(pair[0], "broadcast", vllm_urls=urls([late, pair[0]])) as bridge:
        update(bridge)
        started = start("grpo-serve", model=late.model, engine="transformers", port=late.port)
        started.until(lambda: bridge._servers.arrived)
        assert late.request("POST", "/generate", {"prompt": PROMPT}).status_code == 503
        bridge.check()
        [(ids, logprobs)], _ = late.generate(PROMPT)
        assert gap(bridge.model.module, PROMPT, ids, logprobs) < 1e-4 < gap(load(late.model), PROMPT, ids, logprobs)


def test_a_newcomer_that_fails_the_probe_stays_closed_and_the_run_goes_on(pair, monkeypatch, caplog):
    score = ServerLink.score

    def skewed(link, prompt):
        reply = score(link, prompt)
        for position in reply.prompt_logprobs[1:] if link.url == pair[1].url else ():
            position.update({token: value - 1 for token, value in position.items()})
        return reply

    monkeypatch.setattr(ServerLink, "score", skewed)
    with bridge_to(pair[0], "broadcast", vllm_urls=urls(pair)) as bridge:
        assert update(bridge).probe_gap < 1e-4 and "does not compute from the trainer's weights" in caplog.text
        assert [each.request("POST", "/generate", {"prompt": [1]}).status_code for each in pair] == [200, 503]


@pytest.mark.slow
def test_past_its_restarts_a_run_does_without_a_server(start, model_folder, tmp_path):
    flags = {"model": model_folder("qwen2"), "engine": "transformers", "num_servers": 2, "max_restarts": 0}
    run = start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", training_steps=20, **flags | SAMPLING | SMALL_STEPS)
    run.until(lambda: steps_done(tmp_path / "run") >= 2)
    role_of(run, "serve").kill()
    run.succeeds()
    assert "The run goes on without grpo-serve" in run.output and assert_whole(tmp_path / "run", 20)


@pytest.mark.slow
@pytest.mark.usefixtures("followers_find_the_tests")
def test_ranks_and_servers_take_turns(pair, start, api, tmp_path):
    start_env(start, pair[0], api.url, vllm_urls=",".join(urls(pair)))
    flags = {"vllm_urls": urls(pair), "trainer_procs": 2, "training_steps": 3, "max_staleness": 0, "kl_coef": 0.1}
    with training(pair[0], api.url, tmp_path / "run", "colocated", checkpoint_interval=2, **flags) as trainer:
        train_steps(trainer)
        assert trainer.learner.model.ranks.run_and_gather(bytes_held, trainer.learner) == [0, 0]
        with trainer.bridge.on_device():
            assert min(trainer.learner.model.ranks.run_and_gather(bytes_held, trainer.learner)) > 10**6
            assert [each.get("/is_sleeping")["is_sleeping"] for each in pair] == [True, True]
    assert max(each["policy/logprob_gap_max"] for each in read_metrics(tmp_path / "run")[0]) < 1e-3
    for server in pair:
        assert_serves(server, tmp_path / "run/step_3")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_a_run_outlives_the_death_of_one_of_two_servers(start, model_folder, tmp_path, engine):
    """The reward holds the run back until the server has returned."""
    flags = {
        "model": model_folder("qwen2"),
        "engine": engine,
        "num_servers": 2,
        "max_staleness": 0,
        "training_steps": 30,
    }
    flags |= {"reward": f"{ENVIRONMENTS}:noise_when_let", "grader_timeout": 300}
    run, folder = (
        start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", **flags | SAMPLING | SMALL_STEPS),
        tmp_path / "run",
    )
    run.until(lambda: steps_done(folder) >= 3)
    role_of(run, "serve").kill()
    run.until_it_says("and going on with 1")
    done = steps_done(folder)
    run.until(lambda: steps_done(folder) >= done + 2)
    (tmp_path / "hold").touch()
    run.until_it_says("has joined")
    (tmp_path / "hold").unlink()
    run.succeeds()
    assert "Restarting grpo-serve" in run.output and "Restarting grpo-train" not in run.output
    steps, ledger = read_metrics(folder)[0], assert_whole(folder, 30)
    print("largest gap", largest := max(each["policy/logprob_gap_max"] for each in steps))
    assert largest < 1e-3 and ledger["estimated"] == 0 and ledger["dropped"] == {}
    assert steps[-1]["sync/bytes"] == steps[0]["sync/bytes"] == 2 * min(each["sync/bytes"] for each in steps)
