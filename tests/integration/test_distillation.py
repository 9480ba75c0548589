"""A teacher at a URL, and whole runs that have no reward."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from transformers import AutoTokenizer

from grpo_trainer.base.threads import in_background
from grpo_trainer.errors import PeerFailure, Refused
from grpo_trainer.trainer.served_teacher import ServedTeacher
from tests.support.errors import raising
from tests.support.learning import step_groups
from tests.support.models import load, save_random_model
from tests.support.roles import read_metrics
from tests.support.teaching import advantages_of, awkward_groups, student_of
from tests.support.training import BRIDGES, ENVIRONMENTS, SMALL_STEPS, bridge_to

TOKEN = "the-token-of-the-roles"


@pytest.fixture(scope="module")
def student(model_folder):
    return model_folder("mistral")


@pytest.fixture(scope="module")
def groups(student):
    groups = awkward_groups(load(student))
    return [each for each in groups if each.generation_params["temperature"] == 1]


def test_a_served_teacher_gives_the_advantages_of_a_local_one(server, student, groups):
    served, local = (advantages_of(student_of(student, each), groups) for each in (server.url, server.model))
    print(f"off by {(served - local).nan_to_num().abs().max():.1e}")
    torch.testing.assert_close(served, local, atol=1e-3, rtol=0, equal_nan=True)
    assert local.nan_to_num().abs().mean() > 0.1


def test_a_served_teacher_refuses_another_vocabulary_another_temperature_and_a_trainer(
    embedded_server, student, tmp_path
):
    tokenizer = AutoTokenizer.from_pretrained(other := save_random_model(tmp_path, "mistral"))
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(other)
    with raising("vocabulary_differs", naming="<think>"):
        student_of(other, embedded_server.url)
    with raising("flags_conflict", naming="temperature 0.6"):
        advantages_of(student_of(student, embedded_server.url + "/v1"), step_groups(load(student)))
    with bridge_to(embedded_server), raising("teacher_in_training"):
        student_of(student, embedded_server.url)


@contextmanager
def refusing(code):
    """A server that answers 401 with this code. Yields its URL, and the tokens that it has been sent."""
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent.append(self.headers["Authorization"])
            self.send_response(401)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"code": code}}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sent
        server.shutdown()


def test_the_token_goes_only_to_a_role_that_asks_for_it(monkeypatch):
    monkeypatch.setenv("GRPO_TOKEN", TOKEN)
    with refusing("invalid_api_key") as (url, to_stranger), raising("wrong_peer"):
        ServedTeacher(url, 60)
    with refusing("token_refused") as (url, to_role), raising("token_refused", Refused):
        ServedTeacher(url, 60)
    assert (to_stranger, to_role) == ([None], [None, f"Bearer {TOKEN}"])


@pytest.mark.slow
def test_a_teacher_that_dies_is_awaited_and_must_come_back_the_same(start, model_folder, student, groups):
    def serve(family, **flags):
        return start("grpo-serve", model=model_folder(family), engine="transformers", **flags).ready()

    first = serve("llama")
    patient, impatient = (student_of(student, first.url, stall_timeout=each) for each in (300, 1))
    before = advantages_of(patient, groups)
    first.process.kill()
    first.wait()
    waiting = in_background(lambda: advantages_of(patient, groups))
    with raising("stalled", PeerFailure, naming="the teacher"):
        advantages_of(impatient, groups)
    second = serve("llama", port=first.port)
    torch.testing.assert_close(waiting.result(), before, equal_nan=True)
    second.stop()
    serve("mistral", port=first.port)
    with raising("teacher_changed"):
        advantages_of(patient, groups)


def distil(start, student, teacher, *arguments, **flags):
    usual = {"engine": "transformers", "algorithm": "distill", "group_size": 1, "max_new_tokens": 8, "seed": 0}
    return start("grpo-run", *arguments, model=student, teacher=teacher, **SMALL_STEPS | usual | flags)


def test_a_run_learns_from_prompts_that_have_no_answers(start, student, model_folder, tmp_path):
    (tmp_path / "prompts.csv").write_text("prompt\n" + "".join(f"Say {each}.\n" for each in range(20)))
    run = distil(start, student, model_folder("llama"), data="prompts.csv", training_steps=6)
    run.succeeds()
    steps, evaluations = read_metrics(tmp_path / "run")
    assert [(each["weight_version"], each["reward/mean"]) for each in steps] == [(step, None) for step in range(1, 7)]
    assert all(each["distill/kl"] > 0 for each in steps) and not evaluations and "teacher KL" in run.output
    report = (tmp_path / "run/report.html").read_text()
    assert "KL to the teacher" in report and "equal rewards" not in report + run.output
    assert "has sent advantages" not in run.output


@pytest.mark.slow
@pytest.mark.parametrize("bridge", ["colocated", "lora-auto"])
def test_a_run_of_several_turns_resumes_with_its_teacher(start, student, model_folder, tmp_path, bridge):
    flags = {"max_turns": 2, "training_steps": 2, **BRIDGES[bridge]}
    distil(start, student, model_folder("llama"), f"--env={ENVIRONMENTS}:Countdown", **flags).succeeds()
    start("grpo-run", "--resume", save_path="run", training_steps=4).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert [each["weight_version"] for each in steps] == [1, 2, 3, 4]
    assert all(each["distill/kl"] > 0 and each["episode/turns_mean"] > 1 for each in steps)
