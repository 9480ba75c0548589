"""A real model learns on real vLLM. Graded here, with plain transformers and none of our code."""

import functools
import json
import re
from statistics import mean

import pytest
from transformers import AutoTokenizer

from grpo_trainer.algorithms.objectives import OBJECTIVES
from grpo_trainer.data.order import problem_at
from grpo_trainer.envs.arithmetic import Arithmetic
from tests.support.four_bit import plain_four_bit
from tests.support.models import load
from tests.support.roles import read_metrics

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = (
    "--engine vllm --env arithmetic --weight-bridge-mode shared_vllm --single-copy --training-steps 20 --batch-size 4 "
    "--gradient-accumulation-steps 8 --group-size 8 --max-new-tokens 16 --lr 2e-5 --max-staleness 0"
)


def terms_of(prompt):
    first, second = map(int, re.findall(r"\d+", prompt))
    return first, second


HELD_OUT = tuple(terms_of(each.prompt) for each in Arithmetic().eval_problems())


@functools.cache
def solved_by(folder, loader=load):
    """The held-out sums whose greedy answer ends in the right number."""
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in HELD_OUT]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = loader(folder).generate(**inputs, max_new_tokens=16, do_sample=False)
    texts = tokenizer.batch_decode(answers[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return {
        (a, b) for (a, b), text in zip(HELD_OUT, texts, strict=True) if re.findall(r"\d+", text)[-1:] == [str(a + b)]
    }


def trained_on(checkpoint):
    """The sums that the run drew, by the checkpoint's place in the data. The recorded prompts must bear that out."""
    [position] = json.loads((checkpoint / "grpo_trainer.json").read_text())["data_positions"]
    problems, indices = Arithmetic().train_problems(), set(range(position["next_index"])) - set(position["skipped"])
    drawn = {terms_of(problem_at(problems, position["seed"], index).prompt) for index in indices}
    samples = [json.loads(line) for line in (checkpoint.parent / "samples.jsonl").read_text().splitlines()]
    assert len(samples) == int(checkpoint.name.rpartition("_")[2])
    assert {terms_of(each["messages"][0][0]["content"]) for each in samples} <= drawn
    return drawn


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_twenty_steps_raise_held_out_accuracy_by_a_quarter(start, tmp_path, seed):
    start("grpo-run", *FLAGS.split(), model_name=BASE, save_path="run", seed=seed).succeeds(seconds=1800)
    steps, _ = read_metrics(tmp_path / "run")
    drawn = trained_on(checkpoint := tmp_path / "run/step_20")
    assert len(drawn) == 20 * 4 and drawn.isdisjoint(HELD_OUT)
    # The training set may hold b + a for a held-out a + b, so the gain must also hold without those that were drawn.
    unmirrored = {(a, b) for a, b in HELD_OUT if (b, a) not in drawn}
    gains, gap = [], max(each["policy/logprob_gap_max"] for each in steps)
    for name, sums in {"held out": set(HELD_OUT), "drawn in neither order": unmirrored}.items():
        before, after = (len(solved_by(each) & sums) / len(sums) for each in (BASE, checkpoint))
        print(f"seed {seed}, {len(sums)} sums {name}: accuracy {before:.3f} -> {after:.3f}; gap {gap:.1e}")
        gains.append(after - before)
    assert gap < 1e-3
    assert min(gains) >= 0.25


@pytest.mark.slow
def test_qlora_on_the_servers_4_bit_base_raises_held_out_accuracy_by_a_fifth(start, tmp_path):
    flags = {"weight_bridge_mode": "lora_only", "load_in_4bit": True, "lr": 2e-4, "training_steps": 8, "seed": 0}
    start("grpo-run", *FLAGS.split(), model_name=BASE, save_path="run", eval_limit=4, **flags).succeeds(seconds=1800)
    steps, _ = read_metrics(tmp_path / "run")
    adapter = tmp_path / "run/adapter_step_8"
    assert trained_on(adapter).isdisjoint(HELD_OUT)
    before = len(solved_by(BASE, plain_four_bit)) / len(HELD_OUT)
    after = len(solved_by(adapter, functools.partial(plain_four_bit, BASE))) / len(HELD_OUT)
    gap = max(each["policy/logprob_gap_max"] for each in steps)
    print(f"accuracy {before:.2f} -> {after:.2f}; gap {gap:.1e}")
    assert gap < 1e-3 and after - before >= 0.2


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
    flags["updates_per_batch"] = 2  # At a ratio of 1, the objectives cannot be told apart.
    flags["lr"] = 1e-5  # Half the rate for twice the updates, or the first three steps would hold most of the gain.
    flags["overlap"] = False  # Its rounding would make the seed's run differ from time to time.
    start("grpo-run", *FLAGS.split(), model_name=BASE, save_path="run", **flags).succeeds(seconds=1800)
    steps, evaluations = read_metrics(tmp_path / "run")
    first, last = (mean(each["reward/mean"] for each in part) for part in (steps[:3], steps[-3:]))
    print(f"{objective}: reward {first:.2f} -> {last:.2f}; accuracy {[each['eval/accuracy'] for each in evaluations]}")
    assert last > first + 0.2 and steps[-1]["weight_version"] >= 8
    assert objective == "cispo" or max(each["policy/clipped_share"] for each in steps) > 0
