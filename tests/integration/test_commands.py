"""The installed commands: what they print and import, and how they end."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

import grpo_trainer
from tests.support.errors import raising
from tests.support.roles import ROOT
from tests.support.shapes import save_config_of


def command(*words, **options):
    return subprocess.run([sys.executable, "-m", "grpo_trainer.cli", *words], capture_output=True, text=True, **options)


def test_help_is_grouped_and_shows_the_commands_own_defaults():
    text = " ".join(re.sub("[│─╭╮╰╯]", " ", command("run", "--lr", "wrong", "--help-all", check=True).stdout).split())
    assert re.search(r"optimization options The optimizer\. .*--lr \S+ The peak rate", text)
    assert "lora_restart is lora_only. (default: shared_vllm)" in text
    assert "and trained further, on its base. (required)" in text


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert command("run", "--version", check=True).stdout == f"grpo-run {version}\n"


def test_help_imports_nothing_heavy():
    code = "from grpo_trainer.cli.commands import report; report(['-h'])"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tyro" in imported and not imported & {"torch", "matplotlib", "numpy", "aiohttp", "requests", "rich"}


def test_a_mistyped_key_is_told_with_its_file_and_without_a_traceback(tmp_path):
    (tmp_path / "run.yaml").write_text("model: m\nmax_stalenes: 0\n")
    result = command("run", "--config", "run.yaml", cwd=tmp_path)
    told = "grpo-run: error: In run.yaml: grpo-run has no flag --max-stalenes; did you mean --max-staleness?\n"
    assert (result.returncode, result.stderr) == (2, told)


def test_a_signal_that_an_import_swallows_still_ends_the_role(tmp_path):
    swallows = "try: signal.raise_signal(signal.SIGTERM)\nexcept BaseException: pass"
    (tmp_path / "task.py").write_text(f"import signal, time\n{swallows}\ntime.sleep(30)")
    assert command("env", "--env", "task.py:Task", cwd=tmp_path).returncode == 143


def test_usual_slips_are_answered_with_the_way_forward(start, model_folder, tmp_path):
    (tmp_path / "mine/adapter_step_9").mkdir(parents=True)
    (tmp_path / "mine/adapter_step_10").mkdir()
    model = ["--model", model_folder("llama")]
    for words, named in (
        (["grpo-run", "--resume", "--save-path", "min"], "holds no run to resume"),
        (["grpo-run", *model, "--lora"], "--weight-bridge-mode lora_only"),
        (["grpo-run", *model, "--data", "absent.csv"], "no file absent.csv"),
        (["grpo-run", "--model", "mine"], "such as mine/adapter_step_10"),
        (["grpo-merge", "--adapter", "mine", "--output", "merged"], "mine/adapter_step_10 has no adapter_config"),
    ):
        assert named in start(*words).refusal()
    assert not (tmp_path / "trained_model_checkpoints").exists()


@pytest.mark.parametrize(
    ("flag", "named"),
    [("--logprobs-mode=raw_logprobs", "Leave out --logprobs-mode"), ("--no-such-flag", "vLLM refuses the flags")],
)
def test_vllm_flags_that_cannot_work_are_refused(start, model_folder, flag, named):
    assert named in start("grpo-serve", flag, model=model_folder("llama"), engine="vllm").refusal()


@pytest.mark.parametrize("role", ["serve", "api", "env", "train", "run", "doctor", "merge", "eval", "reward"])
def test_help_imports_no_torch(role):
    command = [sys.executable, "-X", "importtime", "-m", "grpo_trainer.cli", role, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert f"grpo-{role}" in result.stdout
    assert "tyro" in imported and "torch" not in imported


LORA = "--weight-bridge-mode lora_only"


@pytest.mark.slow
def test_the_command_prints_only_the_plan_from_a_config_json_alone(start, tmp_path):
    fitting = start(
        "grpo-run", *LORA.split(), model=save_config_of("Qwen2.5-7B", tmp_path), plan=True, json=True, gpu_memory_gb=24
    )
    fitting.succeeds()
    found = json.loads(fitting.output)
    assert list(found) == ["fits", "server_gb", "trainer_gb", "host_gb", "disk_gb", "flags"]
    assert found["fits"] and 15.2 < found["server_gb"] < 24 - found["trainer_gb"]
    assert list(found["flags"]) == [
        "gpu_memory_utilization",
        "micro_batch_tokens",
        "gradient_checkpointing",
        "colocate",
    ]
    too_large = start("grpo-run", model=save_config_of("Qwen2.5-14B", tmp_path), plan=True, gpu_memory_gb=24)
    assert too_large.wait() == 2 and "it does not fit" in too_large.output
    assert "with --weight-bridge-mode lora_only --load-in-4bit" in too_large.refusal()
    assert not (tmp_path / "trained_model_checkpoints").exists()


@pytest.mark.slow
def test_train_takes_the_plans_flags_too(tmp_path, capsys):
    flags = {"plan": True, "gpu_memory_gb": 16, "save_path": tmp_path / "run"}
    assert grpo_trainer.train(save_config_of("Qwen2.5-0.5B", tmp_path), **flags).steps == []
    assert "it fits" in capsys.readouterr().out and not (tmp_path / "run").exists()
    with raising("does_not_fit"):
        grpo_trainer.train(save_config_of("Qwen2.5-7B", tmp_path), **flags)
