"""A real model learns on real vLLM. Graded here, with plain transformers and none of our code."""

import re
from statistics import mean

import pytest
from transformers import AutoTokenizer

from grpo_trainer.trainer.objective import OBJECTIVES
from tests.support.models import load
from tests.support.roles import read_metrics

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = (
    "--engine vllm --env arithmetic --weight-bridge-mode shared_vllm --single-copy --training-steps 20 --batch-size 4 "
    "--gradient-accumulation-steps 8 --group-size 8 --max-new-tokens 16 --lr 2e-5 --max-staleness 0"
)


def greedy_accuracy(folder):
    pairs = [(a, b) for a in range(1, 21) for b in range(1, 21)]
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = load(folder).generate(**inputs, max_new_tokens=16, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    return sum(re.findall(r"\d+", text)[-1:] == [str(a + b)] for (a, b), text in zip(pairs, texts, strict=True)) / 400


@pytest.mark.slow
def test_twenty_steps_raise_accuracy_by_a_quarter(start, tmp_path):
    start("grpo-run", *FLAGS.split(), model_name=BASE, save_path="run").succeeds(seconds=1800)
    steps, _ = read_metrics(tmp_path / "run")
    before, after = greedy_accuracy(BASE), greedy_accuracy(tmp_path / "run/step_20")
    print(f"accuracy {before} -> {after}")
    assert max(each["policy/logprob_gap_max"] for each in steps) < 1e-3
    assert after - before >= 0.25


@pytest.mark.slow
def test_two_servers_and_two_ranks_agree_at_every_step(start, tmp_path):
    flags = FLAGS.replace("--single-copy", "--use-shared-memory").split()
    several = {"num_servers": 2, "trainer_procs": 2, "training_steps": 4, "eval_limit": 8}
    start("grpo-run", *flags, model_name=BASE, save_path="run", **several).succeeds(seconds=1800)
    gaps = [each["policy/logprob_gap_max"] for each in read_metrics(tmp_path / "run")[0]]
    answered = [int(each) for each in re.findall(r"(\d+) by http", (tmp_path / "run/logs/router.log").read_text())]
    print(f"gaps {gaps}; answered by each server: {answered}")
    assert len(gaps) == 4 and max(gaps) < 1e-3 and len(answered) == 2 and min(answered) > 0


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_raises_the_reward(start, tmp_path, objective):
    flags = {"engine": "transformers", "objective": objective, "training_steps": 10, "seed": 0}
    start("grpo-run", *FLAGS.split(), model_name=BASE, save_path="run", **flags).succeeds(seconds=1800)
    steps, evaluations = read_metrics(tmp_path / "run")
    first, last = (mean(each["reward/mean"] for each in part) for part in (steps[:3], steps[-3:]))
    print(f"{objective}: reward {first:.2f} -> {last:.2f}; accuracy {[each['eval/accuracy'] for each in evaluations]}")
    assert last > first
