"""grpo-api over HTTP, in Atropos's shapes."""

import gzip
import json

import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.groups import ENV, TRAINER, posted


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
    api.post("/scored_data", posted(env_id=0))
    assert api.get("/status-env", {"env_id": 0}) == api.get("/status-env?env_id=0")
    assert api.get("/status-env", {"env_id": 0})["queue_size"] == 1


def test_batches_come_oldest_first_one_step_each(api):
    api.post("/scored_data", posted(10))  # Before any trainer.
    api.post("/register", TRAINER)
    api.post("/scored_data_list", [posted(mark) for mark in range(11, 15)])
    body = gzip.compress(json.dumps(posted(15)).encode())
    assert requests.post(f"{api.url}/scored_data", data=body, headers={"Content-Encoding": "gzip"}).ok

    for step, marks in enumerate([[10, 11], [12, 13], [14, 15]], start=1):
        assert [each["tokens"][0][1] for each in api.get("/batch")["batch"]] == marks
        status = api.get("/status")
        assert (status["current_step"], status["queue_size"]) == (step, 6 - 2 * step)


def test_a_bad_group_is_refused_by_field_and_poisons_nothing(api):
    api.post("/register", TRAINER | {"vocab_size": 100})
    faults = [
        (posted(tokens=[]), "tokens is empty"),
        (posted(scores=[1]), "scores has 1"),
        (posted(scores=[1, None]), "scores"),
        (posted(masks=[[-100], [-100, 2]]), "masks[0] has 1"),
        (posted(scores=[1, "nan"]), "scores"),
        (posted(scores=[1e308, 1.7e308]), "scores"),
        (posted(advantages=[[0, 1e39]]), "advantages[0]"),
        (posted(messages=[[{"role": "user"}]]), "messages[0]"),
        (posted(images=["a picture"]), "images"),
        (posted(inference_logprobs=[[-0.5]] * 2), "inference_logprobs[0] has 1"),
        (posted(advantages=[[0.0, 1.0], [1.0]]), "advantages[1] has 1"),
        (posted(generation_params={"temperature": 0}), "temperature"),
        (posted(-3), "negative"),
        (posted(100), "id 100"),
        (posted(tokens=[[1] * 17] * 2, masks=[[-100] * 17] * 2), "--seq-len"),
        (posted(tokens=[[1, 2]] * 5, masks=[[-100, 2]] * 5, scores=[0] * 5), "whole step"),
    ]
    for bad, named in faults:
        response = api.request("POST", "/scored_data_list", [posted(), bad])
        assert (response.status_code, named in response.text) == (422, True), response.text
    not_a_number = json.dumps(posted(scores=[0, float("nan")]))
    assert (
        requests.post(f"{api.url}/scored_data", data=not_a_number)
        .json()["error"]["message"]
        .startswith("$.scores[1] is not finite")
    )
    assert requests.post(f"{api.url}/scored_data", data=b"x", headers={"Content-Encoding": "gzip"}).status_code == 400

    assert [api.request("POST", path).status_code for path in ("/scored_data", "/scored_data_list")] == [422, 422]

    assert api.get("/status")["accepted"] == 0
    api.post("/scored_data_list", [posted(), posted()])
    assert len(api.get("/batch")["batch"]) == 2


def test_a_waiting_trainer_is_told_why(api):
    version = {"attempt": "a", "number": 0}
    api.post("/register", TRAINER | {"weight_version": version, "max_staleness": 0})
    assert "no live environment" in api.get("/batch")["waiting_for"]
    api.post("/publish", version | {"number": 1})
    api.post("/scored_data_list", [posted(weight_version=version), posted()])
    assert "2 of 4 episodes" in api.get("/batch")["waiting_for"]
    assert "1 stale" in api.get("/batch")["waiting_for"]


def test_a_replaced_trainer_gets_no_more_batches(api):
    for attempt in ("first", "second"):
        api.post("/register", TRAINER | {"weight_version": {"attempt": attempt, "number": 0}})
    api.post("/scored_data_list", [posted(), posted()])
    assert api.request("GET", "/batch", {"attempt": "first"}).status_code == 409
    assert api.get("/batch", {"attempt": "second"})["batch"]


def test_every_field_comes_back_and_sloppy_types_are_read_as_atropos_reads_them(api):
    api.post("/register", TRAINER | {"batch_size": 2})
    fields = {
        "advantages": [[0.0, 1.5]],
        "ref_logprobs": [[1.0, -0.25]] * 2,
        "inference_logprobs": [],
        "messages": [[{"role": "user", "content": "hi", "reward": None}]],
        "generation_params": {"temperature": 0.5},
        "overrides": [{"sft": True}],
        "group_overrides": {},
        "images": ["picture"],
        "env_id": 7,
        "distill_token_ids": [[[1, 2], [3, 4]]],
        "distill_logprobs": [[[-1.0, -2.0], [-3.0, -4.0]]],
    }
    api.post("/scored_data", posted(2.0, scores=[True, False], unknown=1, **fields))
    [returned] = api.get("/batch")["batch"]
    assert returned.items() >= posted(scores=[1, 0], **fields).items() and "unknown" not in returned
    assert api.get("/latest_example") == returned


def test_uneven_groups_stay_apart_and_fill_a_batch_together(api):
    def sized(size):
        return {"tokens": [[1, size]] * size, "masks": [[-100, 1]] * size, "scores": [0] * size, "env_id": 0}

    api.post("/register", TRAINER)
    api.post("/register-env", ENV | {"group_size": 4})
    assert api.post("/scored_data", sized(3)) == {"status": "buffered", "buffer_size": 3}
    assert api.post("/scored_data_list", [sized(2)])["buffered"] == 1
    assert api.get("/batch")["batch"] is None
    api.post("/disconnect-env", {"env_id": 0})  # While it lived, a group of 4 might have come.
    assert "groups of 2 and 3 cannot add up to 4" in api.get("/batch")["waiting_for"]
    api.post("/scored_data", sized(1))
    assert [len(each["tokens"]) for each in api.get("/batch")["batch"]] == [3, 1]


def test_a_group_size_that_can_never_fill_a_batch_is_named_at_once(api):
    api.post("/register", TRAINER | {"batch_size": 10})
    api.post("/register-env", ENV | {"group_size": 4})
    assert "groups of 4 cannot add up to 10" in api.get("/batch")["waiting_for"]


def test_an_environment_that_is_asked_for_groups_and_posts_none_is_named(api):
    def polled():
        api.get("/status-env", {"env_id": 0})
        return "posted nothing" in (why := api.get("/batch")["waiting_for"]) and why

    api.post("/register", TRAINER)
    api.post("/register-env", ENV)
    assert "tied rewards" in api.until(polled)


def test_a_batch_comes_back_until_it_is_acknowledged(api):
    api.post("/register", TRAINER)
    api.post("/scored_data_list", [posted(mark) for mark in range(4)])
    first = api.get("/batch?step=1")
    assert api.get("/batch?step=1") == first != api.get("/batch?step=2")
    assert [api.get("/status")[key] for key in ("trained", "queued", "queue_size")] == [0, 4, 0]
    api.post("/acknowledge", {"step": 1})
    assert [api.get("/status")[key] for key in ("trained", "queued")] == [2, 2]
    assert [api.request("GET", f"/batch?step={step}").status_code for step in (1, 2, 3, 4)] == [409, 200, 200, 409]


def test_a_full_queue_is_reported_until_the_publish_and_never_so_full_that_the_client_exits(api):
    def status():
        return api.get("/status-env", {"env_id": 0})

    version = {"attempt": "a", "number": 0}
    api.post("/register", TRAINER | {"weight_version": version, "max_staleness": 0})
    api.post("/register-env", ENV)
    for step in range(1, 10):
        assert status()["queue_size"] == -2
        api.post("/scored_data_list", [posted(step, env_id=0)] * 2)
        api.get("/batch")
        for _ in range(2):
            assert status()["queue_size"] * 2 // 4 == min(3, 10 - step)
        api.post("/publish", version | {"number": step})


def test_a_client_that_missed_the_hold_has_its_late_groups_dropped(api):
    version = {"attempt": "a", "number": 0}
    api.post("/register", TRAINER | {"weight_version": version, "max_staleness": 0})
    api.post("/register-env", ENV)
    api.get("/status-env", {"env_id": 0})
    api.post("/publish", version | {"number": 1})
    api.post("/scored_data", posted(1, env_id=0))
    assert [api.get("/status-env", {"env_id": 0})["queue_size"] for _ in range(3)] == [6, 6, -2]
    api.post("/scored_data", posted(2, env_id=0))
    assert [api.get("/status")[key] for key in ("dropped", "queue_size")] == [{"stale": 1}, 1]


def test_a_disconnected_environment_is_unknown(api):
    api.post("/register", TRAINER)
    api.post("/register-env", ENV | {"desired_name": None, "weight": -1})
    assert api.get("/status-env", {"env_id": 0})["env_weight"] == 1
    assert [api.post("/disconnect-env", {"env_id": 0})["status"] for _ in range(2)] == ["success", "failure"]
    assert api.request("GET", "/status-env", {"env_id": 0}).status_code == 404


def test_after_a_restart_no_environment_joins_a_run_whose_trainer_may_be_dead(api, start):
    api.post("/register", TRAINER | {"weight_version": {"attempt": "a", "number": 0}})
    api.stop()
    api = start("grpo-api", port=api.port).ready()
    assert api.post("/register-env", ENV) == {"status": "wait for trainer to start"}
    api.get("/batch")
    assert api.post("/register-env", ENV)["status"] == "success"


def scraped(api):
    """Each sample's value, by its type, name and labels, once they have been compared with /status."""
    reply, status = api.request("GET", "/metrics"), api.get("/status")
    assert reply.headers["Content-Type"] == "text/plain; version=0.0.4"
    found = {
        (family.type, sample.name.removeprefix("grpo_api_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(reply.text)
        for sample in family.samples
    }
    dropped = {"stale": 0, "other_attempt": 0, "earlier_run": 0, "unfit": 0} | status["dropped"]
    version = status["weight_version"]
    assert found == {
        ("counter", "groups_accepted_total"): status["accepted"],
        ("counter", "groups_trained_total"): status["trained"],
        ("counter", "groups_replayed_total"): status["replayed"],
        ("counter", "groups_duplicate_total"): status["duplicates"],
        ("counter", "groups_version_estimated_total"): status["version_estimated"],
        **{("counter", "groups_dropped_total", reason): count for reason, count in dropped.items()},
        ("gauge", "groups_waiting"): status["queue_size"],
        ("gauge", "groups_queued"): status["queued"],
        ("gauge", "step"): status["current_step"],
        **({("gauge", "weight_version"): version["number"]} if version else {}),
        ("gauge", "live_environments"): len(status["environments"]),
        ("gauge", "finished"): status["finished"],
    }
    return found


def test_metrics_say_what_status_says(start):
    api = start("grpo-api", replay_fraction=0.5).ready()
    assert not any(scraped(api).values())

    version, logprobs = {"attempt": "a", "number": 20}, [[1.0, -0.5]] * 2
    api.post("/register", TRAINER | {"weight_version": version})
    api.post("/scored_data_list", [posted(inference_logprobs=logprobs)] * 14)
    api.post("/scored_data_list", [posted(group_id="twice", weight_version=version)] * 7)
    api.post("/scored_data_list", [posted(weight_version=version | {"number": 0})] * 7)
    api.post("/scored_data_list", [posted(weight_version=version | {"attempt": "b"})] * 8)
    for query in ("", "", "", "?step=4", "?step=5"):
        api.get(f"/batch{query}")
    api.post("/acknowledge", {"step": 3})
    for _ in range(3):
        api.post("/register-env", ENV)
    api.post("/finish", {"attempt": "a"})
    values = [value for value in scraped(api).values() if value]
    assert len(set(values)) == len(values) == 13  # So that no two could be swapped unseen.

    api.request("GET", "/reset_data")
    assert not any(scraped(api).values())


def test_an_environment_that_a_resumed_run_has_no_place_for_gets_a_warning(api):
    resumed = {"data_positions": [{"env_name": "sums", "seed": 1}], "weight_version": {"attempt": "a", "number": 1}}
    api.post("/register", {"batch_size": 4, "max_token_len": 99} | resumed)
    for name in ("sums", "renamed"):
        env_id = api.post("/register-env", {"group_size": 2, "desired_name": name})["env_id"]
        api.post("/reserve", {"env_id": env_id, "holding": [], "limit": 0, "seed": 2})
    assert "renamed starts afresh" in api.output and "sums starts afresh" not in api.output
