"""Prompts and rewards as services."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from grpo_trainer.config.tasks import GraderOptions, TaskOptions
from grpo_trainer.envs.task import load_task
from grpo_trainer.errors import UserError
from grpo_trainer.grading.rubric import open_rubric
from grpo_trainer.rollout_api.producers import Producers
from grpo_trainer.wire.grading import ScoreRequest
from grpo_trainer.wire.problems import DataPosition
from grpo_trainer.wire.rollouts import EnvRegistration
from tests.support.chaos import assert_whole, steps_done
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS

PROMPTS = [f"Say {number}." for number in range(40)]


@pytest.fixture
def serve_data(start, tmp_path):
    (tmp_path / "rows.csv").write_text("question,answer\n" + "".join(f"{each},1\n" for each in PROMPTS))
    return lambda **flags: start("grpo-data", data="rows.csv", state_dir="state", **{"eval_fraction": 0} | flags)


def draw(service, request_id):
    return service.post("/draw", {"request_id": str(request_id)})["problem"]["prompt"]


def test_replicas_share_one_order_through_a_kill(serve_data):
    service = serve_data().ready()
    with ThreadPoolExecutor(4) as replicas:
        first = list(replicas.map(lambda each: draw(service, each), range(25)))
    service.process.kill()
    service.wait()
    service = serve_data().ready()
    assert draw(service, 24) == first[24]  # As if its reply had been lost.
    rest = [draw(service, each) for each in range(25, 80)]
    assert sorted(first + rest[:15]) == sorted(rest[15:]) == sorted(PROMPTS) and first + rest[:15] != rest[15:]


def test_only_a_new_trainer_moves_the_order(serve_data):
    service = serve_data(seed=5).ready()
    order = [draw(service, each) for each in range(8)]
    position = {"env_name": "rows", "seed": 5, "next_index": 4, "skipped": [1]}
    service.post("/start", {"attempt": "a", "position": position})
    again = [draw(service, "x")]
    service.post("/start", {"attempt": "a", "position": None})  # A second replica.
    assert again + [draw(service, each) for each in "yz"] == [order[1], order[4], order[5]]


def test_a_draw_is_refused_unless_the_order_is_at_its_trainers_place(serve_data):
    service = serve_data(seed=7).ready()
    for attempt in "ab":
        service.post("/start", {"attempt": attempt, "position": {"env_name": "rows", "seed": 99}})
    service.stop()
    service = serve_data(seed=7).ready()
    statuses = [service.request("POST", "/draw", {"request_id": "1", "attempt": each}).status_code for each in "abc"]
    assert statuses == [503, 200, 409]


def test_every_replica_of_a_shared_order_is_told_the_checkpoints_place(store):
    producers, positions = Producers(store), [DataPosition("rows", 99, 1000)]
    replicas = [producers.register(EnvRegistration(4, desired_name="rows")) for _ in range(2)]
    assert [producers.claim_position(each, 555, True, positions) for each in replicas] == positions * 2


def test_a_service_does_not_get_round_the_checks_of_data(serve_data, tmp_path):
    (tmp_path / "rows.csv").write_text("question,gold\nSay 1.,1\n")
    url = serve_data().ready().url
    for flags, named in (
        ({"reward": ("exact",)}, "no column is a usual answer"),
        ({}, "pass --reward"),
        ({"env": "gsm8k"}, "poses"),
    ):
        with pytest.raises(UserError, match=named):
            load_task(TaskOptions.from_flags(data=url, **flags))


@pytest.mark.anyio
async def test_a_grader_does_not_see_the_token(tmp_path, monkeypatch):
    monkeypatch.setenv("GRPO_TOKEN", "x" * 20)
    (path := tmp_path / "spy.py").write_text(
        "import os\ndef spy(completion): return len(os.environ.get('GRPO_TOKEN', ''))"
    )
    async with open_rubric({f"{path}:spy": 1.0}, GraderOptions()) as rubric:
        assert (await rubric.score(ScoreRequest([{"completion": "", "answer": ""}]))).total.grades == [0]


def test_a_rows_tools_and_typed_answer_reach_an_environment_that_asks_for_the_whole(serve_data, tmp_path):
    (tmp_path / "rows.csv").write_text('question,answer,tools\nSay 1.,1,"[{""name"": ""say""}]"\n')
    problem = serve_data().ready().post("/draw", {"request_id": "a", "whole": True})["problem"]
    assert (problem["chat_template_kwargs"], problem["as_given"]) == ({"tools": [{"name": "say"}]}, {"answer": 1})


def test_a_stored_place_is_never_applied_to_other_data(serve_data, tmp_path):
    serve_data().ready().stop()
    stored = (tmp_path / "state/cursor.json").read_text()
    assert "other data, or another --seed" in serve_data(eval_fraction=0.5).refusal()
    for text, named in (
        (stored[:-9], "Cannot use"),
        (stored.replace('"format_version":2', '"format_version":3'), "format 3"),
    ):
        (tmp_path / "state/cursor.json").write_text(text)
        assert named in serve_data().refusal() and (tmp_path / "state/cursor.json").read_text() == text


@pytest.mark.slow
def test_a_run_trains_from_both_services_and_outwaits_their_restarts(serve_data, start, model_folder, tmp_path):
    def serve_reward(**flags):
        return start("grpo-reward", reward=f"{ENVIRONMENTS}:noted_noise", grader_workers=1, **flags)

    def since_registering():
        return (folder / "logs/env.log").read_text().partition("registered as")[2]

    data, reward, folder = serve_data(), serve_reward(), tmp_path / "run"
    flags = {
        "model": model_folder("qwen2"),
        "engine": "transformers",
        "epochs": 2,
        "data": data.url,
        "reward": reward.url,
    }
    run = start("grpo-run", "--env", "dataset", **flags | SAMPLING | SMALL_STEPS)
    for step, service, again in ((3, data, serve_data), (15, reward, serve_reward)):
        run.until(lambda: steps_done(folder) >= step)  # noqa: B023
        service.process.kill()
        run.until(lambda: re.search(f"waiting for .*{service.url}", since_registering()))  # noqa: B023
        again(port=service.port)
    run.succeeds()
    assert assert_whole(folder, 40)["dropped"] == {} and "Restarting" not in run.output
    answers = {tuple(json.loads(line)) for line in (tmp_path / "graded.jsonl").read_text().splitlines()}
    groups = Counter(prompt for prompt, _ in answers if prompt in PROMPTS)
    assert set(groups) == set(PROMPTS) and all(
        6 <= count <= 10 for count in groups.values()
    )  # Twice 4, and the self-test.
