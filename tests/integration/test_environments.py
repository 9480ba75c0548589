"""Environments at work: a user's own data and reward, dynamic sampling, mixes, and the dry run."""

import json
import os
import re
import shlex
import subprocess
from statistics import mean

import pytest

from grpo_trainer.trainer.loop import train_steps
from tests.support.models import save_reward_model
from tests.support.roles import BIN, read_metrics, words
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS, start_env, training


@pytest.fixture
def trained(embedded_server, api, tmp_path):
    def trained(**flags):
        with training(embedded_server, api.url, tmp_path / "run", max_staleness=0, **flags) as trainer:
            train_steps(trainer)
        return read_metrics(tmp_path / "run")

    return trained


def test_the_manuals_csv_and_reward_train_from_another_folder(start, model_folder, pytestconfig, tmp_path):
    manual = (pytestconfig.rootpath / "docs/environments.md").read_text()
    table, code, command = (manual.split(f"```{kind}\n")[1].split("```")[0] for kind in ("csv", "python", "bash"))
    (tmp_path / "capitals.csv").write_text(table)
    (tmp_path / "reward.py").write_text(code)
    exec(code, names := {})
    assert names["reward"]("It is Lima.", "Lima") >= 1 > names["reward"]("", "Lima")  # 1 counts as correct.
    small = {"model": model_folder("llama"), "engine": "transformers", "epochs": 4, **SAMPLING, **SMALL_STEPS}
    start(*shlex.split(command.splitlines()[-1]), **small).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert [each["step"] for each in steps] == [1, 2, 3, 4, 5, 6]  # Of 2 prompts each.
    assert steps[-1]["weight_version"] > 0 and steps[0]["reward/env/capitals"] == steps[0]["reward/part/reward"]


@pytest.mark.slow
def test_a_reward_model_behind_the_service_is_learned_from(embedded_server, start, api, trained, tmp_path):
    service = start("grpo-reward", reward=f"model:{save_reward_model(tmp_path / 'judge')}").ready()
    start_env(start, embedded_server, api.url, reward=service.url, group_size=8, seed=0)
    steps, _ = trained(training_steps=20, gradient_accumulation_steps=16, lr=2e-3)
    rewards = [each["reward/part/service"] for each in steps]
    print(f"reward {mean(rewards[:3]):.2f} -> {mean(rewards[-3:]):.2f}")
    assert min(rewards[-3:]) > max(rewards[:3]) and {each["reward/error_share"] for each in steps} == {0}


def test_the_gsm8k_server_reports_both_scores_and_counts_long_prompts(
    embedded_server, start, api, trained, pytestconfig, tmp_path
):
    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        rows = [{"question": f"Q{n}" + " and more" * 60 * (n % 4 == 0), "answer": f"So.\n#### {n}"} for n in range(8)]
        (tmp_path / f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    script, peers = (
        pytestconfig.rootpath / "environments/gsm8k_server.py",
        {"vllm_port": embedded_server.port, "atropos_url": api.url},
    )
    env = start("python", script, "serve", data="data", **peers | SAMPLING)
    steps, evaluations = trained(training_steps=6)
    assert {"reward/part/gsm8k", "reward/part/last_number"} <= set(steps[0])
    assert {"eval/part/gsm8k", "eval/part/last_number"} <= set(evaluations[0])
    assert (sum(each["data/too_long"] for each in steps) in (2, 3, 4), evaluations[0]["eval/prompts"]) == (True, 6)
    assert "prompt(s) that are too long; the last has 6" in env.output and "2 of 8 held-out prompts" in env.output


def test_dynamic_sampling_fills_each_batch_with_groups_that_teach(embedded_server, start, api, trained):
    start_env(start, embedded_server, api.url, "MostlyTied", dynamic_sampling=True, max_resamples=50)
    steps, _ = trained(training_steps=5)
    assert {each["reward/tied_share"] for each in steps} == {0} and sum(each["data/resampled"] for each in steps) >= 10


def test_dynamic_sampling_gives_up_at_its_limit_and_says_why(embedded_server, start, api, trained):
    env = start_env(
        start, embedded_server, api.url, reward="exact", dynamic_sampling=True, max_resamples=2, max_new_tokens=30
    )
    [step], _ = trained(training_steps=1)
    assert (step["train/skipped"], step["data/resampled"]) == ("tied", 4)
    assert "after 3 tied groups in a row: every answer earned 0" in env.output


def test_a_grader_that_passes_its_self_test_and_then_always_fails_ends_the_environment(embedded_server, start, api):
    api.post("/register", {"batch_size": 400, "max_token_len": 99})
    env = start_env(
        start, embedded_server, api.url, reward=f"{ENVIRONMENTS.with_name('rewards.py')}:only_the_self_test"
    )
    assert env.wait() == 2
    assert re.search(
        r"(?s)in only_the_self_test.*episodes failed, the last because ZeroDivisionError",
        env.output.rpartition("Traceback")[2],
    )


@pytest.mark.slow
def test_environments_mix_by_weight_in_one_run(start, model_folder, tmp_path):
    (tmp_path / "sums.yaml").write_text("env: arithmetic\nreward: [length]\nweight: 3\neval_limit: 4\n")
    flags = {"model": model_folder("llama"), "engine": "transformers", "training_steps": 10, **SAMPLING, **SMALL_STEPS}
    start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", extra_envs="sums.yaml", **flags | {"batch_size": 4}).succeeds()
    steps, evaluations = read_metrics(tmp_path / "run")
    counts = sorted(sum(each["batch/sequences_by_env"].get(env_id, 0) for each in steps) for env_id in "01")
    assert counts[0] / sum(counts) == pytest.approx(0.25, abs=0.05)
    # The weights hold over the run. One step may have the groups of one environment alone.
    sums, noisy = (
        [each[key] for each in steps if key in each] for key in ("reward/env/arithmetic", "reward/env/Noisy")
    )
    assert mean(sums) < 0 < mean(noisy)
    assert len(sums) + len(noisy) == sum(len(each["batch/sequences_by_env"]) for each in steps)
    assert [(each["eval/prompts"], "eval/env/Noisy" in each) for each in evaluations] == [(9, True)] * 2


@pytest.mark.parametrize("command", ["grpo-env", "grpo-run"])
def test_a_dry_run_prints_prompts_answers_and_rewards_and_writes_nothing(command, embedded_server, start, tmp_path):
    where = (
        {"vllm_port": embedded_server.port}
        if command == "grpo-env"
        else {"model": embedded_server.model, "engine": "transformers"}
    )
    dry = start(command, "--dry-run", "--reward", "last_number", "length", **where | SAMPLING | {"max_new_tokens": 60})
    dry.succeeds()
    assert (
        len(re.findall(r"the reference answer is '\d+'\n--- the model sees .*\n  <s>What is .*\?</s><s>\n", dry.output))
        == 3
    )
    assert len(re.findall(r"--- reward \S+ \(last_number [01], length \S+\)", dry.output)) == 12
    assert all(each.isprintable() for each in dry.output.replace("\n", ""))
    assert [each.suffix for each in tmp_path.iterdir()] == [".log"]


def test_a_dry_run_ends_quietly_when_its_reader_leaves(embedded_server, tmp_path):
    command = shlex.join([str(BIN / "grpo-env"), "--dry-run", *words(vllm_port=embedded_server.port, **SAMPLING)])
    ended = subprocess.run(["bash", "-eo", "pipefail", "-c", f"{command} | true"], cwd=tmp_path, capture_output=True)
    assert ended.returncode == 0 and b"BrokenPipe" not in ended.stderr


@pytest.mark.slow
@pytest.mark.skipif("GSM8K_DIR" not in os.environ, reason="set GSM8K_DIR to a folder with train.jsonl and test.jsonl")
@pytest.mark.parametrize("mode", ["shared_vllm", "lora_only"])
def test_smollm_trains_and_is_evaluated_on_gsm8k_on_vllm(mode, start, tmp_path):
    """So small a model is seldom right, so a small reward for not repeating itself breaks the ties."""
    (tmp_path / "variety.py").write_text(
        "def variety(completion):\n    words = completion.split()\n    return len(set(words)) / max(len(words), 1)\n"
    )
    flags = (
        "--model HuggingFaceTB/SmolLM2-135M-Instruct --engine vllm --env gsm8k "
        "--reward gsm8k last_number variety.py:variety --reward-weights 1 0.5 0.1 --training-steps 3 --batch-size 1 "
        "--gradient-accumulation-steps 16 --max-new-tokens 96 --max-model-len 512 --eval-limit 8 --max-staleness 0 "
        "--seed 1 --save-path run"
    )
    run = start("grpo-run", *flags.split(), data=os.environ["GSM8K_DIR"], weight_bridge_mode=mode)
    run.succeeds(seconds=1800)
    steps, evaluations = read_metrics(tmp_path / "run")
    gaps = [each["policy/logprob_gap_max"] for each in steps]
    print(f"{run.output}\n{mode}: largest gap by step {gaps}")
    assert [each["weight_version"] for each in steps] == [1, 2, 3] and max(gaps) < 1e-3
    assert all(each["train/grad_norm"] > 0 for each in steps)
    assert mode == "lora_only" or {each["sync/bytes"] for each in steps} == {0}, "The weights were copied."
    assert [each["eval/prompts"] for each in evaluations] == [8, 8]
