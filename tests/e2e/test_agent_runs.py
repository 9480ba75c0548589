"""Whole runs of agents that have nothing of ours in them."""

import json
import re
import shlex
import sys

import pytest
from transformers import AutoTokenizer

import grpo_trainer
from grpo_trainer.data.order import problem_at
from grpo_trainer.envs.arithmetic import Arithmetic
from tests.e2e.test_learning import BASE, FLAGS, HELD_OUT, terms_of
from tests.support.models import load
from tests.support.roles import ROOT, read_metrics

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples/agent.py"


def solved_by(folder):
    """The held-out sums that the example's two turns get right, greedily, with transformers alone."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder, padding_side="left"), load(folder)
    chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in HELD_OUT]
    for _ in range(2):
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        for chat, text in zip(chats, texts := tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True):
            chat += [
                {"role": "assistant", "content": text},
                {"role": "user", "content": "So what is the final answer?"},
            ]
    return {
        sums for sums, text in zip(HELD_OUT, texts, strict=True) if re.findall(r"\d+", text)[-1:] == [str(sum(sums))]
    }


def assert_trained_on_two_calls(steps):
    names = ("reward/mean", "episode/turns_mean", "episode/samples_mean", "train/grad_norm", "policy/logprob_gap_max")
    for step in steps:
        print(step["step"], {name: step[name] for name in names})
        assert step["episode/turns_mean"] >= 2 and step["episode/failed_share"] == 0
    assert max(each["policy/logprob_gap_max"] for each in steps) < 1e-3
    assert sum(each["train/skipped"] is None and each["train/grad_norm"] > 0 for each in steps) >= 2


def test_an_agent_of_two_calls_raises_held_out_accuracy_by_a_quarter(start, tmp_path):
    flags = {"agent": f"{EXAMPLE}:solve", "training_steps": 12, "seed": 0}
    start("grpo-run", *FLAGS.split(), model_name=BASE, save_path="run", **flags).succeeds(seconds=3600)
    steps, evaluations = read_metrics(tmp_path / "run")
    assert_trained_on_two_calls(steps)
    [position] = json.loads((tmp_path / "run/step_12/grpo_trainer.json").read_text())["data_positions"]
    problems = Arithmetic().train_problems()
    drawn = {terms_of(problem_at(problems, position["seed"], at).prompt) for at in range(position["next_index"])}
    assert drawn and drawn.isdisjoint(HELD_OUT)
    before, after = (len(solved_by(each)) / len(HELD_OUT) for each in (BASE, tmp_path / "run/step_12"))
    print(f"held out {before:.2f} -> {after:.2f}; by the run's count", [each["eval/accuracy"] for each in evaluations])
    assert after - before >= 0.25


def test_the_same_agent_streams_as_a_command_and_its_run_resumes(start, tmp_path):
    flags = {"agent_command": shlex.join([sys.executable, str(EXAMPLE)]), "eval_limit": 4, "seed": 0}
    sizes = {"training_steps": 2, "gradient_accumulation_steps": 4}
    start("grpo-run", *FLAGS.split(), model_name=BASE, save_path="run", **flags | sizes).succeeds(seconds=1800)
    start("grpo-run", "--resume", save_path="run", training_steps=3).succeeds(seconds=1800)
    assert_trained_on_two_calls(steps := read_metrics(tmp_path / "run")[0])
    assert [each["step"] for each in steps] == [1, 2, 3]


def test_an_agent_of_a_public_framework_trains_unchanged(tmp_path):
    from tests.support.framework_agent import solve

    sizes = {"batch_size": 4, "gradient_accumulation_steps": 4, "max_new_tokens": 24, "eval_limit": 4}
    flags = {"engine": "vllm", "single_copy": True, "max_staleness": 0, "chat_template": "add-tools", "seed": 0}
    result = grpo_trainer.train(BASE, agent=solve, training_steps=2, save_path=tmp_path / "run", **flags | sizes)
    assert_trained_on_two_calls(result.steps)
    assert "So what is the sum?" in (tmp_path / "run/report.html").read_text()
