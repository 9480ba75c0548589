"""reasoning-gym, and --env-args. OpenEnv's servers and verifiers are in tests/adapters."""

import json
import os
import re
import sys
from statistics import mean

import pytest
import reasoning_gym
from reasoning_gym.factory import DATASETS
from transformers import AutoTokenizer

from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import EnvConfig
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.data.order import problem_at
from grpo_trainer.envs.adapters.reasoning_gym import EVALUATING
from grpo_trainer.envs.producer import OwnOrder
from grpo_trainer.envs.task import load_task
from grpo_trainer.grading.reasoning_gym import columns_of, load_scorer
from grpo_trainer.grading.rubric import open_rubric
from grpo_trainer.grading.trial import request_for
from tests.support.errors import raising
from tests.support.models import load
from tests.support.roles import read_metrics

pytestmark = pytest.mark.anyio
ONE_DIGIT = {"max_terms": 2, "max_digits": 1}
BRIEF = "Reply with the number alone."


def options_for(env, arguments, **flags):
    return TaskOptions.from_flags(env=env, env_args=json.dumps(arguments), grader_workers=1, **flags)


def questions(problems):
    return [each.prompt[-1]["content"] for each in problems]


async def rewards(options, texts_of):
    """What the task's graders, in their own process, give texts for its first problem."""
    task = load_task(options)
    async with open_rubric(task.graders, options.graders) as rubric:
        request = request_for(task.train[0], [(text, [0]) for text in texts_of(task.train[0].answer)])
        return (await rubric.score(request)).total.grades


async def test_no_seed_or_limit_trains_on_a_held_out_question():
    """These settings have only 200 questions, so that any two seeds share nearly all."""
    held_out = questions(load_task(options_for("reasoning-gym:chain_sum", ONE_DIGIT)).held_out)
    other = load_task(options_for("reasoning-gym:chain_sum", ONE_DIGIT | {"seed": 7, "size": 5000}, eval_limit=0))
    order = OwnOrder(other.train, 1, other.is_generated)
    trained = {*questions(other.train), *questions([(await order.draw())[1] for _ in range(50)])}
    assert 25 < len(held_out) == len(set(held_out)) < 60
    assert trained.isdisjoint(held_out) and len(trained) + len(held_out) == 200


def test_a_wide_task_has_ever_new_problems():
    task = load_task(options_for("reasoning-gym:chain_sum", {"min_terms": 4}))
    assert (len(task.train), len(task.held_out)) == (10**6, 200)
    assert len(set(questions(task.train[-500:]))) == 500


async def test_a_mixture_is_graded_by_the_packages_own_partial_credit():
    mixture = {
        "datasets": [{"name": "products", "config": {"max_digits": 2}}, {"name": "spell_backward", "weight": 0.1}]
    }
    options = options_for("reasoning-gym:composite", mixture, eval_limit=0)
    size = len(load_task(options).train[0].answer)
    given = await rewards(
        options, lambda answer: [f"So <answer>{answer}</answer>", f" {answer}\n", f"It is {answer}", "?"]
    )
    assert given == [1, 1, size / (size + 6), 0]


@pytest.mark.parametrize(
    ("name", "text"), [("prime_factorization", "I do not know."), ("game_of_life", '{"a": 1}'), ("boxnet", "12")]
)
def test_an_answer_that_makes_the_grader_raise_counts_as_none(name, text):
    dataset = reasoning_gym.create_dataset(name, seed=0, size=1)
    with pytest.raises((ValueError, KeyError, TypeError)):
        dataset.score_answer(text, dataset[0])
    assert load_scorer(name, {})(text, columns_of(dataset[0])["entry"]) == 0


def test_a_problem_that_cannot_be_made_is_passed_over_unless_none_can(monkeypatch, caplog):
    kind, _ = DATASETS["gcd"]
    make, one_in = kind.__getitem__, 3
    monkeypatch.setattr(kind, "__getitem__", lambda self, at: make(self, at) if at % one_in else 1 / 0)
    task = load_task(options_for("reasoning-gym:gcd", {}, eval_limit=10))
    assert len(task.held_out) == 10 and len(set(questions(task.train[:30]))) == 30
    assert "passed over 10 problem(s)" in caplog.text
    one_in = 1
    with raising("env_args_invalid", naming="ZeroDivisionError"):
        task.train[0]


def test_an_entrys_tuples_reach_its_grader():
    entry = reasoning_gym.create_dataset("rearc", seed=0, size=1)[0]
    assert load_scorer("rearc", {})(entry["answer"], columns_of(entry)["entry"]) == 1


@pytest.mark.parametrize(
    ("name", "arguments", "warns"),
    [("n_queens", {}, True), ("composite", {"datasets": [{"name": "countdown"}]}, True), ("gcd", {}, False)],
)
def test_a_grader_that_runs_the_answer_is_warned_of(caplog, name, arguments, warns):
    load_task(options_for(f"reasoning-gym:{name}", arguments, eval_limit=0))
    assert ("as Python" in caplog.text) == warns


def test_without_reasoning_gym_the_install_command_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym.composite", None)
    with raising("not_installed", naming="pip install reasoning-gym"):
        load_task(options_for("reasoning-gym:gcd", {}))


def test_a_harness_of_verifiers_has_as_many_turns_as_an_agent():
    assert parse(EnvConfig, "grpo-env", ["--env", "verifiers:any"]).max_turns == 64


MINE = """
from grpo_trainer.envs import Environment, Problem

class Mine(Environment):
    def __init__(self, word, pay=1): self.word, self.pay = word, pay
    def train_problems(self): return [Problem("Say it.", self.word)]
    def reward(self, problem, completion): return self.pay * (completion == self.word)
"""


async def test_env_args_of_a_config_file_reach_a_users_class_and_its_grading_processes(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "run.yaml").write_text(
        f"env: {tmp_path}/mine.py:Mine\nenv-args:\n  word: plum\n  pay: 2.5\ngrader-workers: 1\n"
    )
    config = parse(EnvConfig, "grpo-env", ["--config", str(tmp_path / "run.yaml")])
    assert await rewards(config, lambda answer: [answer, "plum", "pear"]) == [2.5, 2.5, 0]


@pytest.mark.parametrize(
    ("env", "arguments", "flags", "code", "named"),
    [
        ("mine.py:Mine", {}, {}, "env_args_invalid", "word"),
        ("mine.py:Mine", {"word": "a", "wage": 1}, {}, "env_args_invalid", "wage.*word, pay"),
        ("mine.py:Mine", [1], {}, "flag_invalid", "--env-args"),
        ("arithmetic", {"a": 1}, {}, "env_args_invalid", "no arguments"),
        ("gsm8k", {"a": 1}, {}, "env_args_invalid", "--env-args"),
        ("reasoning-gym:chainsum", {}, {}, "flag_invalid", "chain_sum"),
        ("reasoning-gym:chain_sum", {"digits": 1}, {}, "env_args_invalid", "max_digits"),
        ("reasoning-gym:chain_sum", {"max_digits": 0}, {}, "env_args_invalid", "max_digits"),
        ("reasoning-gym:chain_sum", {"size": 2.5}, {}, "env_args_invalid", "size"),
        ("reasoning-gym:chain_sum", {"seed": "a"}, {}, "env_args_invalid", "--env-args"),
        ("reasoning-gym:composite", {"datasets": ["gcd"]}, {}, "env_args_invalid", "datasets"),
        ("reasoning-gym:gcd", {}, {"data": "rows.csv"}, "flags_conflict", "--data"),
        ("openenv:localhost:8000", {}, {}, "flag_invalid", "URL"),
        ("openenv:http://127.0.0.1:1", {"rest": {}}, {}, "env_args_invalid", "rest.*reset"),
        ("openenv:http://127.0.0.1:1", {}, {"agent": "a.py:f"}, "flags_conflict", "--agent"),
        ("verifiers:any", {"python": "./absent"}, {}, "file_missing", "absent"),
        ("verifiers:any", {}, {}, "not_installed", "pip install"),
    ],
)
def test_what_does_not_suit_an_environment_is_refused_by_name(
    tmp_path, monkeypatch, env, arguments, flags, code, named
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    with raising(code, naming=named):
        load_task(options_for(env, arguments, **flags))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(DATASETS.keys() - {"composite"}))
def test_every_task_is_graded_as_its_package_grades_it(name, monkeypatch):
    assert load_task(options_for(f"reasoning-gym:{name}", {}, eval_limit=0)).train[-1].prompt
    dataset, score = reasoning_gym.create_dataset(name, seed=3, size=10), load_scorer(name, {})
    monkeypatch.setenv("WAS_RUN", "no")
    score("__import__('os').environ.update(WAS_RUN='yes')", columns_of(dataset[0])["entry"])
    assert (os.environ["WAS_RUN"] == "yes") == (name in EVALUATING)
    for entry in dataset[0], dataset[1]:
        examples = [
            entry["metadata"].get(key) for key in ("possible_answer", "example_correct_answer", "example_answer")
        ]
        texts = [each if isinstance(each, str) else json.dumps(each) for each in (entry["answer"], *examples) if each]
        for text in (each.strip() for each in (*texts, "12")):
            theirs = 0 if (name, text) == ("boxnet", "12") else dataset.score_answer(text, entry)  # That one raises.
            assert score(f"<answer>{text}</answer>", columns_of(entry)["entry"]) == theirs


def solved_by(folder, sums):
    """The share of greedy answers that are the right number and no more, and of those that begin with it."""
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer([f"{BRIEF}\n\n{each}" for each in sums], padding=True, return_tensors="pt")
    ids = load(folder).generate(**inputs, max_new_tokens=6, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    totals = [sum(map(int, re.findall(r"-?\d+", each.replace("- ", "-")))) for each in sums]
    pairs = list(zip(totals, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
    return [mean(bool(re.match(rf"\s*{total}{end}", text)) for total, text in pairs) for end in (r"\.?\s*$", r"\b")]


@pytest.mark.slow
def test_twenty_steps_of_chain_sum_raise_held_out_accuracy(start, tmp_path):
    """The prompts are raw, since in a chat this model settles for the partial credit of '3 - 5 = -2'."""
    base, env, settings = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "reasoning-gym:chain_sum",
        ONE_DIGIT | {"max_digits": 2},
    )
    flags = "--engine transformers --training-steps 20 --batch-size 8 --gradient-accumulation-steps 8 --group-size 8 "
    flags += f"--max-new-tokens 6 --lr 2e-5 --max-staleness 0 --seed 0 --prompt-format raw --env {env} --save-path run"
    start("grpo-run", *flags.split(), model=base, env_args=json.dumps(settings), system_prompt=BRIEF).succeeds(1800)
    task, checkpoint = load_task(options_for(env, settings)), tmp_path / "run/step_20"
    [position] = json.loads((checkpoint / "grpo_trainer.json").read_text())["data_positions"]
    drawn = set(questions(problem_at(task.train, position["seed"], at) for at in range(position["next_index"])))
    samples = map(json.loads, (tmp_path / "run/samples.jsonl").read_text().splitlines())
    assert {each["messages"][0][1]["content"] for each in samples} <= drawn
    held_out = questions(task.held_out)
    assert drawn.isdisjoint(held_out)
    before, after = solved_by(base, held_out), solved_by(checkpoint, held_out)
    reported = [each["eval/accuracy"] for each in read_metrics(tmp_path / "run")[1]]
    print(f"{len(held_out)} held out; whole and by their beginning: {before} -> {after}; the run says {reported}")
    assert after[0] - before[0] >= 0.15 and reported[-1] - reported[0] >= 0.15
