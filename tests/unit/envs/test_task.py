"""From the flags to a task: the built-in ones, and those in files."""

import pytest

from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.arithmetic import Arithmetic
from grpo_trainer.envs.task import load_task
from grpo_trainer.errors import UserError


def test_held_out_sums_are_never_trained_on():
    train, held_out = Arithmetic().train_problems(), Arithmetic().eval_problems()
    every = {(f"What is {a} + {b}?", str(a + b)) for a in range(1, 21) for b in range(1, 21)}
    assert (len(train), len(held_out)) == (300, 100)
    assert {(each.prompt, each.answer) for each in train + held_out} == every


def test_the_example_environment_loads_from_its_file(pytestconfig):
    task = load_task(TaskOptions.from_flags(env=f"{pytestconfig.rootpath}/environments/spelling.py:Spelling"))
    assert [task.environment.reward(task.train[0], text) for text in ("APPLE", "Apple", "pear")] == [1.0, 0.2, 0.0]


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("arithmetics", "give one of arithmetic"),
        ("absent.py:Mine", "no file absent.py"),
        ("mine.py:Other", "defines no 'Other'"),
        ("mine.py:Mine", "define train_problems"),
        ("mine.py:Ungraded", "define reward in it, or pass --reward"),
        ("dataset", "needs --data"),
    ],
)
def test_a_wrong_environment_is_explained(tmp_path, monkeypatch, name, named):
    monkeypatch.chdir(tmp_path)
    classes = (
        "class Mine(Environment): pass\nclass Ungraded(Mine):\n  def train_problems(self): return [Problem('a')]\n"
    )
    (tmp_path / "mine.py").write_text(f"from grpo_trainer.envs import Environment, Problem\n{classes}")
    with pytest.raises(UserError, match=named):
        load_task(TaskOptions.from_flags(env=name))


def test_the_published_comparison_has_its_settings(pytestconfig):
    config = parse(RunConfig, "grpo-run", ["--config", str(pytestconfig.rootpath / "configs/gsm8k_qwen_lora.yaml")])
    assert (config.episodes_per_step, config.group_size, config.lora.lora_r, config.optimization.lr) == (
        64 * 5,
        5,
        32,
        3e-5,
    )
