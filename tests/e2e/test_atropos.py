"""Atropos's own tests, environments and API, unmodified, against our roles."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import mean

import pytest

from grpo_trainer.net.ports import free_ports
from tests.support.groups import assert_conserved, posted
from tests.support.models import gap, load
from tests.support.roles import ROOT, Service, read_metrics
from tests.support.training import start_env, start_trainer

SUPPORT = ROOT / "tests/support"


@pytest.fixture
def stock_env(start):
    def stock_env(server, api, name, **config):
        where = {"rollout_server_url": api.url, "server": {"base_url": f"{server.url}/v1", "model_name": server.model}}
        return start(
            "python", SUPPORT / "stock_env.py", json.dumps({"wandb_name": name, "group_size": 4} | where | config)
        )

    return stock_env


@pytest.fixture
def run_api(tmp_path):
    api = Service(tmp_path, "python", "-m", "atroposlib.cli.run_api", host="127.0.0.1")
    yield api.ready("/")
    api.stop()


def test_atroposlibs_http_tests_pass(tmp_path):
    folder = Path(find_spec("atroposlib").submodule_search_locations[0]) / "tests"
    # Each file starts a server of its own, and the first keeps its to the end of the session, so that one goes last.
    files = [folder / f"test_api_{name}.py" for name in ("compression", "messages_handling", "legacy")]
    options = ["-q", "-p", "redirect_atropos", "-p", "no:cacheprovider", "-c", os.devnull]
    environment = os.environ | {"PYTHONPATH": str(SUPPORT), "GRPO_TEST_PORT": str(free_ports(1)[0])}
    command = [sys.executable, "-m", "pytest", *options, *files]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, "36 passed" in result.stdout) == (0, True), result.stdout


@pytest.mark.parametrize(
    ("engine", "config"),
    [
        ("vllm", {}),
        # It must be held although it would run further ahead, and must not leave before the last step.
        pytest.param(
            "transformers",
            {"total_steps": -1, "max_batches_offpolicy": 8, "min_batch_allocation": 0.5},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_stock_environment_feeds_the_trainer_on_policy(
    shared_server, start, api, stock_env, tmp_path, engine, config
):
    server = shared_server(engine, "llama")
    stock_env(server, api, "stock", slow_seconds=0.5, **config)
    start_trainer(start, server, api.url, training_steps=12, max_staleness=0).succeeds()

    steps, _ = read_metrics(tmp_path / "run")
    print("slow share", mean(each["reward/mean"] for each in steps))
    print(f"largest gap {max(each['policy/logprob_gap_max'] for each in steps)}; {api.get('/status')}")
    assert [each["weight_version"] for each in steps] == list(range(1, 13))
    assert all(each["policy/logprob_gap_max"] < 1e-3 and each["staleness/estimated_share"] == 1 for each in steps)
    assert mean(each["reward/mean"] for each in steps) == pytest.approx(0.5, abs=0.15)
    assert_conserved(api)


@pytest.mark.slow
def test_a_stock_environment_rides_out_restarts(unstarted_server, start, api, stock_env, tmp_path):
    server = unstarted_server("transformers", "llama")
    stock_env(server, api, "stock")
    start_trainer(
        start, server, api.url, "restart", engine="transformers", training_steps=2, max_staleness=0
    ).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert [(each["weight_version"], each["policy/logprob_gap_max"] < 1e-3) for each in steps] == [(1, True), (2, True)]


@pytest.mark.slow
def test_running_ahead_does_not_cost_it_its_slow_rollouts(embedded_server, start, api, stock_env, tmp_path):
    stock_env(embedded_server, api, "stock", slow_seconds=0.5, max_batches_offpolicy=1)
    trainer = start_trainer(start, embedded_server, api.url, training_steps=15, max_staleness=1)
    trainer.succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    print("slow share", mean(each["reward/mean"] for each in steps), steps[-1]["queue/dropped"])
    assert mean(each["reward/mean"] for each in steps) == pytest.approx(0.5, abs=0.15)


@pytest.mark.slow
def test_stock_environments_with_weights_1_and_3_get_those_shares(server, start, api, stock_env, tmp_path):
    stock_env(server, api, "light", inference_weight=1.0)
    stock_env(server, api, "heavy", inference_weight=3.0, sends_logprobs=False)
    trainer = start_trainer(start, server, api.url, training_steps=50, max_staleness=0, gradient_accumulation_steps=8)
    trainer.succeeds()

    steps, _ = read_metrics(tmp_path / "run")
    both = [each["batch/sequences_by_env"] for each in steps[10:]]  # By then each has surely registered.
    names = {api.get("/status")["environments"][index][:5]: str(index) for index in (0, 1)}
    share = sum(each.get(names["light"], 0) for each in both) / (16 * len(both))
    print(f"the light environment's share: {share}")
    assert share == pytest.approx(0.25, abs=0.05)
    assert trainer.output.count("without the sampler's log-probs") == 1


@pytest.mark.slow
def test_our_trainer_and_environment_finish_a_run_against_atropos_own_api(embedded_server, start, run_api, tmp_path):
    trainer = start_trainer(start, embedded_server, run_api.url, training_steps=6)
    trainer.until(lambda: run_api.get("/info")["batch_size"] == 8)
    run_api.post("/scored_data_list", [posted(10**6), posted(scores=[1])])  # It lets these through.
    env = start_env(start, embedded_server, run_api.url)
    trainer.succeeds()
    env.succeeds()

    steps, evaluations = read_metrics(tmp_path / "run")
    assert [(each["weight_version"], each["staleness/max"]) for each in steps] == [(n, None) for n in range(1, 7)]
    assert evaluations == []
    assert "no weight versions" in trainer.output and "lose their weight versions" in env.output
    assert trainer.output.count("left a group out") == steps[-1]["queue/dropped"] == 2
    [(ids, logprobs)], _ = embedded_server.generate([1, 2, 3])
    assert gap(load(tmp_path / "run/step_6"), [1, 2, 3], ids, logprobs) < 1e-3
    assert "holds an earlier run" in start_trainer(start, embedded_server, run_api.url, save_path="again").refusal()


@pytest.mark.slow
def test_an_environment_that_uses_tokenize_for_trainer_runs_without_an_edit(start, model_folder, tmp_path):
    (tmp_path / "their_env.py").write_text(
        "import sys\nfrom atroposlib.utils.tokenize_for_trainer import tokenize_for_trainer\n"
        "from transformers import AutoTokenizer\n"
        "chat = [{'role': 'user', 'content': '!'}, {'role': 'assistant', 'content': '#'}]\n"
        "if __name__ == '__main__': print(tokenize_for_trainer(AutoTokenizer.from_pretrained(sys.argv[1]), chat))"
    )
    (run := start("python", "-m", "grpo_trainer.cli.atropos", "their_env.py", model_folder("llama"))).succeeds()
    assert "{'tokens': [256, 0, 257, 256, 2, 257], 'masks': [-100, -100, -100, -100, 2, 257]}" in run.output
