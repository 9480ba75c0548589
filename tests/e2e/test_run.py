"""grpo-run: one command, and nothing left behind."""

import re
import socket

import psutil
import pytest

from grpo_trainer.base.processes import Child, stop
from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.launcher.layout import lay_out
from grpo_trainer.launcher.role_configs import role_configs
from grpo_trainer.net.ports import free_ports
from tests.support.models import load
from tests.support.roles import read_metrics, running
from tests.support.training import ENVIRONMENTS, SMALL_STEPS
from vllm_patching.launch import server_flags


@pytest.fixture
def run(start, model_folder):
    def run(*arguments, env="Noisy", **flags):
        usual = {"model": model_folder("llama"), "engine": "transformers", "group_size": 4, "max_new_tokens": 8}
        return start("grpo-run", "--env", f"{ENVIRONMENTS}:{env}", *arguments, **usual | SMALL_STEPS | flags)

    return run


def descendants(launcher):
    launcher.until_it_says("accuracy")
    return psutil.Process(launcher.process.pid).children(recursive=True)


def test_a_run_shows_each_step_and_leaves_its_results(run, tmp_path):
    loss = "def loss(logprobs, advantages): return LOG.write('x') * -logprobs * advantages"
    (tmp_path / "mine.py").write_text(f"import torch\nLOG = open('{tmp_path}/unflushed', 'a')\n{loss}")
    launcher = run(training_steps=30, dtype="bfloat16", top_p=0.9, objective=f"{tmp_path}/mine.py:loss")
    processes = descendants(launcher)
    launcher.succeeds()

    assert (tmp_path / "run").stat().st_mode & 0o777 == 0o700
    assert len(processes) > 4 and not running(processes)
    assert (tmp_path / "unflushed").read_text()
    assert sum("reward" in line for line in launcher.output.splitlines()) == 30
    steps, evaluations = read_metrics(tmp_path / "run")
    assert (len(steps), len(evaluations)) == (30, 2)
    assert {"time/step", "time/sync", "time/pause", "policy/logprob_gap_mean", "format_version"} <= set(steps[0])
    assert load(tmp_path / "run/step_30").config.tie_word_embeddings
    assert '"dtype": "bfloat16"' in (tmp_path / "run/step_30/config.json").read_text()
    assert len((tmp_path / "run/samples.jsonl").read_text().splitlines()) == 30
    assert parse(RunConfig, "grpo-run", ["--config", str(tmp_path / "run/config.yaml")]).training_steps == 30

    before = (tmp_path / "run/metrics.jsonl").read_bytes()
    assert "holds an earlier run; choose another --save-path" in run().refusal()
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == before


@pytest.mark.slow
def test_without_restarts_the_death_of_a_role_ends_the_run_and_is_reported(run):
    launcher = run(training_steps=100_000, max_restarts=0)
    processes = descendants(launcher)
    next(process for process in processes if "env" in process.cmdline()).kill()
    assert "grpo-env was ended by a signal (Killed)" in launcher.refusal()
    assert not running(processes)


@pytest.mark.slow
def test_a_trainers_own_server_follows_a_launcher_that_is_killed(run):
    launcher = run(training_steps=100_000, weight_bridge_mode="none")
    processes = descendants(launcher)
    launcher.process.kill()
    psutil.wait_procs(processes, timeout=15)
    assert not running(processes)


@pytest.mark.slow
def test_environments_ride_out_restarts_in_mid_answer(run, tmp_path):
    launcher = run(weight_bridge_mode="none", training_steps=4, vllm_restart_interval=2, max_new_tokens=200)
    launcher.succeeds()
    steps, evaluations = read_metrics(tmp_path / "run")
    assert ([each["weight_version"] for each in steps], len(evaluations)) == ([0, 1, 1, 2], 2)
    assert (tmp_path / "run/logs/serve.log").read_text().count("listening on") == 3
    restarted_on = re.findall(r"engine for (\S+\.served\S+)", (tmp_path / "run/logs/serve.log").read_text())
    assert (len(restarted_on), len(set(restarted_on))) == (2, 1)  # vLLM's compile cache goes by the path.


@pytest.mark.slow
def test_the_death_of_the_trainers_own_server_ends_the_run(run):
    launcher = run(weight_bridge_mode="none", training_steps=100_000, vllm_restart_interval=50_000, max_restarts=0)
    next(process for process in descendants(launcher) if "serve" in process.cmdline()).kill()
    assert "grpo-serve was ended by a signal (Killed)" in launcher.refusal()


@pytest.mark.slow
def test_a_vllm_that_is_still_starting_follows_its_killed_trainer(start, api, model_folder):
    flags = {"model": model_folder("llama"), "engine": "vllm", "vllm_port": free_ports(1)[0], "atropos_url": api.url}
    trainer = start("grpo-train", **flags)
    children = psutil.Process(trainer.process.pid).children
    trainer.until(lambda: any("EngineCore" in each.name() for each in running(children(recursive=True))))
    processes = children(recursive=True)
    trainer.process.kill()
    psutil.wait_procs(processes, timeout=15)
    assert not running(processes)


def test_a_grader_that_raises_ends_the_run_with_its_traceback(run):
    launcher = run(env="Broken")
    assert launcher.wait() != 0
    assert "ZeroDivisionError: the grader is broken" in launcher.output


def test_a_grader_that_returns_no_number_is_named(run):
    assert re.search(r"Forgetful .* returned no finite number.*: None", run(env="Forgetful").refusal())


def test_an_environment_that_leaves_early_ends_the_run(run):
    assert "grpo-env exited with code 0" in run(env="Quitting").refusal()


def test_problems_of_the_wrong_type_are_named(run):
    assert "gave 'Say 1.' as a problem; wrap each in Problem" in run(env="Unwrapped").refusal()


def test_a_grandchild_that_ignores_sigterm_is_ended(tmp_path):
    child = Child(["bash", "-c", "(trap '' TERM; echo up; exec sleep 600) & wait"], tmp_path / "log")
    while child.last_lines(1) != ["up"]:
        assert child.exit_code() is None
    processes = psutil.Process(child.pid).children(recursive=True)
    stop([child])
    assert processes and not running(processes)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instrukt", "./no/such/folder"])
def test_a_wrong_model_name_ends_each_command_before_anything_starts(run, start, tmp_path, name):
    commands = [
        run(model=name),
        start("grpo-serve", model=name, engine="vllm"),
        start("grpo-train", model=name, weight_bridge_mode="shared_vllm", save_path="run"),
    ]
    for command in commands:
        assert f"Model '{name}' is neither a folder" in command.refusal()
        assert len(command.output.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_a_busy_port_is_reported_and_its_holder_left_alone(run, start, model_folder):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        commands = [
            ("--vllm-port", run(vllm_port=port)),
            ("--atropos-url", run(atropos_url=f"http://localhost:{port}")),
            ("--port", start("grpo-serve", model=model_folder("llama"), engine="vllm", port=port)),
            ("--vllm-port", start("grpo-train", model=model_folder("llama"), vllm_port=port)),
            ("--port", start("grpo-api", port=port)),
        ]
        for flag, command in commands:
            assert (
                f"Port {port} is already in use; stop what holds it, or choose another with {flag}" in command.refusal()
            )
        socket.create_connection(("127.0.0.1", port)).close()


def test_a_group_size_that_does_not_divide_the_batch_is_refused_before_anything_starts(run, tmp_path):
    assert "--group-size 3 does not divide the 8 episodes of a step; change it" in run(group_size=3).refusal()
    assert not (tmp_path / "run").exists()


def test_on_a_gpu_vllm_is_started_with_what_the_bridge_needs(model_folder):
    def flags(*arguments):
        config = parse(RunConfig, "grpo-run", ["--model", model_folder("llama"), "--engine", "vllm", *arguments])
        return server_flags(role_configs(config, lay_out(config, ["0"]))["serve"], on_cpu=False)

    assert "--dtype=bfloat16" in flags()
    lora = flags("--weight-bridge-mode", "lora_only", "--lora-r", "20")
    assert {"--enable-lora", "--max-lora-rank=32"} <= set(lora) and "--enforce-eager" not in lora
    assert "--enable-sleep-mode" in flags("--colocate")
    assert "--gpu-memory-utilization=0.2" in flags("--vllm-gpu-memory-utilization", "0.2")
