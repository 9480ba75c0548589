"""A server ends with its engine, and a trainer saves at once when it loses its server or is told to stop."""

import os
import signal
import threading

import pytest
import requests
import torch

from grpo_trainer.bridge.trainer.restart import OwnedServer
from grpo_trainer.bridge.trainer.servers import ServerLink
from grpo_trainer.errors import PeerFailure
from grpo_trainer.trainer.loop import train_step, train_steps
from tests.support.chaos import stopping_at_sigterm
from tests.support.errors import raising
from tests.support.learning import weights
from tests.support.models import load
from tests.support.roles import read_metrics
from tests.support.training import training

ONE_GROUP = {"gradient_accumulation_steps": 1, "training_steps": 5, "stall_timeout": 60}


@pytest.fixture
def one_batch(api):
    """The address of a rollout API that holds one batch, and has no environment to bring another."""
    group = {"tokens": [[1, 2, 10], [1, 2, 20]], "masks": [[-100, -100, 10], [-100, -100, 20]], "scores": [1, 0]}
    api.post("/scored_data", group)
    return api.url


def assert_first_step_saved(trainer, server, folder):
    saved = weights(load(folder / "step_1"))
    assert torch.equal(saved, weights(trainer.bridge.model.module))
    assert not torch.equal(saved, weights(load(server.model)))
    [record], _ = read_metrics(folder)
    return record


def test_a_server_ends_with_its_engine_and_a_trainer_that_waits_for_a_batch_saves(faulty_server, one_batch, tmp_path):
    server = faulty_server("transformers")
    with training(server, one_batch, tmp_path / "run", **ONE_GROUP) as trainer:
        train_step(trainer, 1, trainer.source.next_batch(1), publishes=True)
        trainer.source.acknowledge(1, trainer.bridge.version)
        server.fault.write_text("bad step")
        assert server.request("POST", "/generate", {"prompt": [1]}).status_code == 500
        server.fault.unlink()
        server.generate([1])  # One failed step is no death.

        server.fault.write_text("lost device")
        with pytest.raises(requests.ConnectionError):
            server.generate([1])
        assert server.wait() == 75 and "grpo-serve: error: The engine has failed for good" in server.output
        with raising("peer_not_listening", PeerFailure), trainer.run.saving_at_a_stop():
            trainer.source.next_batch(2)
        assert_first_step_saved(trainer, server, tmp_path / "run")
    server.stop()


@pytest.mark.parametrize("kind", ["single-copy", "colocated"])  # A colocated save publishes, and so probes again.
def test_a_stop_does_not_wait_for_the_probe(embedded_server, one_batch, tmp_path, monkeypatch, kind):
    over, asked, outwaited = threading.Event(), [], []

    def score_behind_a_long_queue(link, request):
        asked.append(request)
        if len(asked) == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        outwaited.append(not over.wait(20))
        raise PeerFailure("The probe was waited for.")

    with training(embedded_server, one_batch, tmp_path / "run", kind, **ONE_GROUP) as trainer:
        monkeypatch.setattr(ServerLink, "score", score_behind_a_long_queue)
        with pytest.raises(SystemExit, match="143"), stopping_at_sigterm():
            train_steps(trainer)
        over.set()
        assert asked and not any(outwaited)
        assert embedded_server.get("/v1/weights")["state"] == "serving"
        record = assert_first_step_saved(trainer, embedded_server, tmp_path / "run")
    assert (record["weight_version"], record["sync/probe_gap"]) == (1, None)


@pytest.mark.slow
def test_a_stop_does_not_wait_for_a_server_that_the_trainer_restarts(
    unstarted_server, one_batch, tmp_path, monkeypatch
):
    server, start = unstarted_server("transformers", "llama"), OwnedServer.start

    def start_and_be_stopped(owned, model):
        signal.raise_signal(signal.SIGTERM)
        start(owned, model)

    with training(server, one_batch, tmp_path / "run", "restart", engine="transformers", **ONE_GROUP) as trainer:
        monkeypatch.setattr(OwnedServer, "start", start_and_be_stopped)
        with pytest.raises(SystemExit, match="143"), stopping_at_sigterm():
            train_steps(trainer)
        assert trainer.bridge.version.number == 0
        assert_first_step_saved(trainer, server, tmp_path / "run")
