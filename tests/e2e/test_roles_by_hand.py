"""The loop with each role started on its own."""

import json
import signal

import pytest

from grpo_trainer.net.ports import free_ports
from tests.support.groups import assert_conserved
from tests.support.models import gap, load
from tests.support.roles import read_metrics
from tests.support.training import start_env, start_trainer

LONG_PROMPT = [at % 250 for at in range(300)]


def post_group(server, api, prompt, temperature):
    """An environment in a few lines, which knows only Atropos's fields. It rewards even token ids."""
    choices, _ = server.generate(prompt, n=4, max_tokens=8, temperature=temperature)
    group = {
        "tokens": [prompt + ids for ids, _ in choices],
        "masks": [[-100] * len(prompt) + ids for ids, _ in choices],
        "inference_logprobs": [[1.0] * len(prompt) + logprobs for _, logprobs in choices],
        "scores": [sum(token % 2 == 0 for token in ids) / len(ids) for ids, _ in choices],
        "generation_params": {"temperature": temperature},
    }
    assert api.post("/scored_data", group)["status"] == "received"


def test_with_a_plain_client_the_server_ends_up_serving_the_checkpoint(any_server, start, api, tmp_path):
    trainer = start_trainer(start, any_server, api.url, training_steps=3, max_staleness=0)
    trainer.until(lambda: api.get("/info")["batch_size"] == 8)

    any_server.complete(LONG_PROMPT)
    _, reply = any_server.complete(LONG_PROMPT)
    if any_server.engine == "vllm":
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256

    for step in range(3):
        trainer.until(lambda: api.get("/status")["weight_version"]["number"] == step)  # noqa: B023
        post_group(any_server, api, LONG_PROMPT, temperature=1.0)
        post_group(any_server, api, LONG_PROMPT[:20], temperature=0.7)
    trainer.succeeds()

    checkpoint, base = load(tmp_path / "run/step_3"), load(any_server.model)
    for route in (any_server.complete, any_server.generate):
        [(ids, logprobs)], _ = route(LONG_PROMPT, max_tokens=16, ignore_eos=True)
        assert gap(checkpoint, LONG_PROMPT, ids, logprobs) < 1e-3
        assert gap(base, LONG_PROMPT, ids, logprobs) > 0.05

    steps, evaluations = read_metrics(tmp_path / "run")
    assert [(each["step"], each["weight_version"], each["sync/bytes"]) for each in steps] == [
        (1, 1, 0),
        (2, 2, 0),
        (3, 3, 0),
    ]
    assert all(each["policy/logprob_gap_max"] < 1e-3 and each["staleness/estimated_share"] == 1 for each in steps)
    assert evaluations == []
    assert_conserved(api)


@pytest.mark.parametrize(
    ("engine", "order"),
    [
        ("transformers", "env train api serve"),
        pytest.param("transformers", "api serve train env", marks=pytest.mark.slow),
        pytest.param("vllm", "train env serve api", marks=pytest.mark.slow),
    ],
)
def test_roles_start_in_any_order_and_say_what_they_wait_for(engine, order, start, model_folder, tmp_path):
    server_port, api_port = free_ports(2)
    api_url = f"http://127.0.0.1:{api_port}"

    class server:
        model, port = model_folder("qwen2"), server_port

    roles = {}
    for name in order.split():
        if name == "serve":
            roles[name] = start("grpo-serve", model=server.model, engine=engine, port=server_port).ready()
        elif name == "api":
            roles[name] = start("grpo-api", port=api_port).ready()
        elif name == "env":
            roles[name] = start_env(start, server, api_url, temperature=0.8)
        else:
            roles[name] = start_trainer(start, server, api_url, training_steps=3, max_staleness=0)
        if name in ("env", "train") and len(roles) < 4:
            roles[name].until_it_says("waiting for")
    roles["train"].succeeds()
    roles["env"].succeeds()

    steps, evaluations = read_metrics(tmp_path / "run")
    assert max(each["policy/logprob_gap_max"] for each in steps) < 1e-3
    assert [(each["step"], each["eval/prompts"]) for each in evaluations] == [(0, 5), (3, 5)]
    [(ids, logprobs)], _ = roles["serve"].complete(LONG_PROMPT, ignore_eos=True)
    assert gap(load(tmp_path / "run/step_3"), LONG_PROMPT, ids, logprobs) < 1e-3


@pytest.mark.parametrize("server", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("sync_every", [1, 3])
@pytest.mark.parametrize("staleness", [0, 1])
def test_pacing_never_stalls_although_steps_are_skipped(server, start, api, tmp_path, staleness, sync_every):
    env = start_env(start, server, api.url, "TiedInSpells", grader_workers=1)
    start_trainer(start, server, api.url, training_steps=16, max_staleness=staleness, sync_every=sync_every).succeeds()
    env.succeeds()

    steps, _ = read_metrics(tmp_path / "run")
    assert [each["step"] for each in steps] == list(range(1, 17))
    assert {each["train/skipped"] for each in steps} == {None, "tied"}
    assert max(each["staleness/max"] for each in steps) <= staleness
    assert all((each["policy/logprob_gap_max"] or 0) < 1e-3 for each in steps)
    rounds = [steps[first : first + sync_every] for first in range(0, 16, sync_every)]
    learned = [any(each["train/skipped"] is None for each in round_) for round_ in rounds]
    assert not all(learned)
    assert steps[-1]["weight_version"] == sum(learned)
    assert (steps[-1]["queue/dropped"], api.get("/status")["dropped"]) == (0, {})
    assert_conserved(api)

    [(ids, logprobs)], _ = server.complete(LONG_PROMPT, ignore_eos=True)
    assert gap(load(tmp_path / "run/step_16"), LONG_PROMPT, ids, logprobs) < 1e-3


@pytest.mark.slow
def test_the_room_of_a_dead_environment_goes_to_the_next(embedded_server, start, api, tmp_path):
    trainer = start_trainer(start, embedded_server, api.url, training_steps=2, max_staleness=0, checkpoint_interval=1)
    trainer.until(lambda: api.get("/info")["batch_size"] == 8)
    env_id = api.post("/register-env", {"group_size": 4})["env_id"]
    trainer.until(lambda: len(api.post("/reserve", {"env_id": env_id, "holding": [], "limit": 9})["group_ids"]) == 2)

    start_env(start, embedded_server, api.url)
    trainer.succeeds()
    about = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("run/step_*/grpo_trainer.json"))]
    assert [(each["format_version"], each["step"]) for each in about] == [(2, 1), (2, 2)]


def test_an_interrupted_trainer_leaves_the_server_to_the_next(embedded_server, start, api):
    first = start_trainer(start, embedded_server, api.url)
    first.until_it_says("waiting for an environment")
    first.process.send_signal(signal.SIGINT)
    assert (first.wait(), "Traceback" in first.output) == (130, False)
    assert embedded_server.request("POST", "/v1/weights/attach", {"attempt": "next"}).ok
    embedded_server.post("/v1/weights/detach", {"attempt": "next"})


def test_a_server_that_holds_another_model_is_named(server, start, api, model_folder):
    message = start_trainer(start, server, api.url, model_name=model_folder("qwen2")).refusal()
    assert f"holds '{server.model}', not '{model_folder('qwen2')}'; start it with the trainer's model" in message


def test_a_group_size_that_does_not_divide_the_batch_is_explained_to_both_sides(embedded_server, start, api):
    env = start_env(start, embedded_server, api.url, group_size=3)
    trainer = start_trainer(start, embedded_server, api.url)
    assert "group size of 3 does not divide the trainer's 8 episodes a step; change --group-size" in env.refusal()
    trainer.until_it_says("group size of 3 does not divide")


@pytest.mark.slow
def test_an_environment_takes_nothing_from_a_server_that_the_trainer_does_not_update(embedded_server, start, api):
    other = start("grpo-serve", model=embedded_server.model, engine="transformers").ready()
    trainer = start_trainer(start, embedded_server, api.url)
    trainer.until_it_says("waiting for an environment")
    env = start_env(start, other, api.url)
    env.until_it_says("both must name the same servers")
    env.stop()
    assert [api.get("/status")[key] for key in ("accepted", "environments")] == [0, []]


def test_the_manuals_plain_client_feeds_a_run(embedded_server, start, api, pytestconfig, tmp_path):
    code = (pytestconfig.rootpath / "docs/environments.md").read_text().split("```python")[-1].split("```")[0]
    code = code.replace("http://127.0.0.1:9001", embedded_server.url).replace("http://127.0.0.1:8000", api.url)
    start("python", "-c", code)
    start_trainer(start, embedded_server, api.url, training_steps=2, gradient_accumulation_steps=64).succeeds()
    assert read_metrics(tmp_path / "run")[0][0]["policy/logprob_gap_max"] < 1e-3


@pytest.mark.slow
def test_a_run_with_replay_outlives_kills_of_the_api(embedded_server, start, tmp_path):
    api = start("grpo-api", replay_fraction=0.5).ready()
    env = start_env(start, embedded_server, api.url)
    trainer = start_trainer(start, embedded_server, api.url, training_steps=30, max_staleness=0)
    for progress in ("mapped", "step  3/30", "step 11/30", "step 20/30", "step 29/30"):
        trainer.until_it_says(progress)
        api.process.kill()
        api.wait()
        api = start("grpo-api", port=api.port, replay_fraction=0.5).ready()
    trainer.succeeds()
    env.succeeds()

    steps, evaluations = read_metrics(tmp_path / "run")
    assert [each["replay/share"] for each in steps] == [0] + [0.5] * 29
    assert all(each["staleness/max"] == 0 and each["policy/logprob_gap_max"] < 1e-3 for each in steps)
    assert len(evaluations) == 2
    assert [api.get("/status")[key] for key in ("trained", "replayed", "queued")] == [31, 29, 0]
    assert_conserved(api)
