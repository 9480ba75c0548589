"""The shell recipes as they are shipped, on a tiny model."""

import json
import os
import signal

import psutil
import pytest

from grpo_trainer.net.ports import free_ports
from tests.support.roles import BIN, ROOT, Role, read_metrics, running
from tests.support.training import ENVIRONMENTS

SCRIPTS = ROOT / "scripts"
ON_VLLM = ["single_copy", "broadcast_14b", "lora_quick_test", "legacy"]


@pytest.fixture
def recipe(tmp_path, model_folder):
    def recipe(name, *arguments, **variables):
        vllm_port, api_port = free_ports(2)
        usual = {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "MODEL": model_folder("qwen2"),
            "ENGINE": "transformers",
            "ENVIRONMENT": f"{ENVIRONMENTS}:Noisy",
            "GPU": "",
            "SERVER_GPUS": "",
            "TRAINER_GPUS": "",
            "STEPS": 2,
            "MAX_LEN": 256,
            "MAX_NEW_TOKENS": 8,
            "VLLM_PORT": vllm_port,
            "API_PORT": api_port,
            "SAVE_PATH": "run",
        }
        variables = {name: str(value) for name, value in (usual | variables).items()}
        started.append(Role(tmp_path, SCRIPTS / f"{name}.sh", *arguments, env=variables))
        return started[-1]

    started = []
    yield recipe
    for each in started:
        each.stop()


def descendants(script):
    script.until_it_says("accuracy")
    return psutil.Process(script.process.pid).children(recursive=True)


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        pytest.param(name, "transformers", marks=[] if name == "single_copy" else pytest.mark.slow)
        for name in (*ON_VLLM, "colocated")
    ]
    + [pytest.param(name, "vllm", marks=pytest.mark.slow) for name in ON_VLLM],
)
def test_a_recipe_trains_and_stops_what_it_started(recipe, name, engine, tmp_path):
    script = recipe(name, "--max-staleness", "0", ENGINE=engine, TENSOR_PARALLEL=2 if engine == "vllm" else 1)
    processes = descendants(script)
    script.succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert steps[-1]["weight_version"] > 0 and steps[0]["policy/logprob_gap_max"] < 1e-3
    assert len(list(tmp_path.glob("run/*step_2"))) == 1
    psutil.wait_procs(processes, timeout=5)  # multiprocessing's tracker leaves just after vLLM.
    assert len(processes) >= 4 and not running(processes)


@pytest.mark.slow
def test_a_recipe_trains_on_a_users_folder_with_their_reward(recipe, tmp_path):
    (folder := tmp_path / "my task").mkdir()
    for split in ("train", "test"):
        rows = [{"question": f"{split} {number}?", "answer": f"#### {number}"} for number in range(20)]
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "reward.py").write_text(ENVIRONMENTS.read_text())
    task = {"ENVIRONMENT": "gsm8k", "REWARD": "my task/reward.py:noise", "DTYPE": "bfloat16", "EVAL_LIMIT": 3}
    recipe("lora_quick_test", "--data", "my task", "--gradient-accumulation-steps", "8", **task).succeeds()
    steps, evaluations = read_metrics(tmp_path / "run")
    assert steps[-1]["weight_version"] == 2 and "reward/part/noise" in steps[0]
    assert [each["eval/prompts"] for each in evaluations] == [3, 3]
    assert "train " in (tmp_path / "run/samples.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), [("split_node", "transformers"), ("single_copy_14b", "vllm")])
def test_a_recipe_for_several_gpus_trains(recipe, name, engine, tmp_path):
    small = ["--gradient-accumulation-steps", "16", "--max-staleness", "0"]
    recipe(name, *small, ENGINE=engine, SERVERS=2, RANKS=2).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert steps[-1]["weight_version"] == 2 and max(each["policy/logprob_gap_max"] for each in steps) < 1e-3


@pytest.mark.slow
def test_a_recipe_that_is_told_to_stop_ends_its_roles(recipe):
    script = recipe("legacy", STEPS=1000)
    processes = descendants(script)
    script.process.send_signal(signal.SIGTERM)
    assert script.wait() == 143
    assert not running(processes)


def test_a_server_that_cannot_start_ends_the_recipe_with_its_error(recipe):
    script = recipe("single_copy", MODEL="./no/such/model")
    assert script.wait() == 1
    assert "is neither a folder" in script.output


def test_a_recipe_does_not_take_another_runs_api_for_its_own(recipe, api):
    script = recipe("legacy", API_PORT=api.port)
    assert (script.wait(), f"Port {api.port} is already in use" in script.output) == (1, True)
    assert api.get("/info")["batch_size"] == -1


def test_a_role_that_dies_ends_the_recipe(recipe):
    script = recipe("legacy", ENVIRONMENT="no-such-environment")
    assert (script.wait(), "give one of arithmetic" in script.output) == (1, True)
