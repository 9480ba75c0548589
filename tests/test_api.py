"""grpo-api over HTTP, in Atropos's shapes."""

import gzip
import json

import pytest
import requests

TRAINER = {
    "wandb_group": "group",
    "wandb_project": "project",
    "batch_size": 4,
    "max_token_len": 16,
    "checkpoint_dir": "checkpoints",
    "save_checkpoint_interval": 5,
    "starting_step": 0,
    "num_steps": 10,
}
ENV = {"max_token_length": 16, "desired_name": "sums", "weight": 1.0, "group_size": 2, "min_batch_allocation": None}


def group(mark=2, **changes):
    return {"tokens": [[1, mark]] * 2, "masks": [[-100, mark]] * 2, "scores": [0, 1]} | changes


@pytest.fixture
def api(start):
    return start("grpo-api").ready()


def test_the_handshake(api):
    assert api.get("/info") == {"batch_size": -1, "max_token_len": -1}
    assert api.get("/wandb_info") == {"group": None, "project": None}
    assert api.post("/register-env", ENV) == {"status": "wait for trainer to start"}
    assert api.get("/batch")["status"] == "error"

    assert isinstance(api.post("/register", TRAINER)["uuid"], int)
    assert api.get("/info") == {"batch_size": 4, "max_token_len": 16}
    assert api.get("/batch")["batch"] is None
    assert api.post("/register-env", ENV) == {
        "status": "success",
        "env_id": 0,
        "wandb_name": "sums_0",
        "checkpoint_dir": "checkpoints",
        "starting_step": 0,
        "checkpoint_interval": 5,
        "num_steps": 10,
    }
    api.post("/scored_data", group(env_id=0))
    assert api.get("/status-env", {"env_id": 0}) == api.get("/status-env?env_id=0")
    assert api.get("/status-env", {"env_id": 0})["queue_size"] == 1


def test_batches_come_oldest_first_one_step_each(api):
    api.post("/scored_data", group(10))  # Before any trainer.
    api.post("/register", TRAINER)
    api.post("/scored_data_list", [group(mark) for mark in range(11, 15)])
    body = gzip.compress(json.dumps(group(15)).encode())
    assert requests.post(f"{api.url}/scored_data", data=body, headers={"Content-Encoding": "gzip"}).ok

    for step, marks in enumerate([[10, 11], [12, 13], [14, 15]], start=1):
        assert [each["tokens"][0][1] for each in api.get("/batch")["batch"]] == marks
        status = api.get("/status")
        assert (status["current_step"], status["queue_size"]) == (step, 6 - 2 * step)


def test_a_bad_group_is_refused_by_field_and_poisons_nothing(api):
    api.post("/register", TRAINER | {"vocab_size": 100})
    faults = [
        (group(tokens=[]), "tokens is empty"),
        (group(scores=[1]), "scores has 1"),
        (group(scores=[1, None]), "scores"),
        (group(masks=[[-100], [-100, 2]]), "masks differs"),
        (group(masks=[[1, 2]] * 2), "masks[0]"),
        (group(inference_logprobs=[[-0.5]] * 2), "inference_logprobs differs"),
        (group(advantages=[[0.0, 1.0]]), "advantages differs"),
        (group(generation_params={"temperature": 0}), "temperature"),
        (group(-3), "negative"),
        (group(100), "id 100"),
        (group(tokens=[[1] * 17] * 2, masks=[[-100] * 17] * 2), "--seq-len"),
        (group(tokens=[[1, 2]] * 3, masks=[[-100, 2]] * 3, scores=[0, 1, 2]), "does not divide"),
    ]
    for bad, named in faults:
        response = api.request("POST", "/scored_data_list", [group(), bad])
        assert (response.status_code, named in response.text) == (422, True), response.text
    not_a_number = json.dumps(group(scores=[0, float("nan")]))
    assert requests.post(f"{api.url}/scored_data", data=not_a_number).status_code == 400
    assert requests.post(f"{api.url}/scored_data", data=b"x", headers={"Content-Encoding": "gzip"}).status_code == 400

    assert api.get("/status")["accepted"] == 0
    api.post("/scored_data_list", [group(), group()])
    assert len(api.get("/batch")["batch"]) == 2


def test_a_waiting_trainer_is_told_why(api):
    version = {"attempt": "a", "number": 0}
    api.post("/register", TRAINER | {"weight_version": version, "max_staleness": 0})
    assert "no live environment" in api.get("/batch")["waiting_for"]
    api.post("/publish", version | {"number": 1})
    api.post("/scored_data_list", [group(weight_version=version), group()])
    assert "2 of 4 sequences" in api.get("/batch")["waiting_for"]
    assert "1 stale" in api.get("/batch")["waiting_for"]


def test_a_replaced_trainer_gets_no_more_batches(api):
    for attempt in ("first", "second"):
        api.post("/register", TRAINER | {"weight_version": {"attempt": attempt, "number": 0}})
    api.post("/scored_data_list", [group(), group()])
    assert api.request("GET", "/batch", {"attempt": "first"}).status_code == 409
    assert api.get("/batch", {"attempt": "second"})["batch"]
