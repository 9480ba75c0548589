from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.envs import Problem
from grpo_trainer.envs.arithmetic import Arithmetic, last_number
from grpo_trainer.envs.registry import load_environment
from grpo_trainer.errors import UserError


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        ("12", 1),
        ("5 + 7 = 12.", 1),
        ("It is **12**!", 1),
        ("12.0", 1),
        ("19-12", 1),
        ("11,12", 1),
        ("12, or else 13", 0),
        ("112", 0),
        ("1,012", 0),
        ("0.12", 0),
        ("12.5", 0),
        ("-12", 0),
        ("twelve", 0),
        ("", 0),
    ],
)
def test_the_last_number_must_be_the_sum(completion, reward):
    assert Arithmetic().reward(Problem("What is 5 + 7?", "12"), completion) == reward


@given(st.text(), st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}"]), st.sampled_from(["", ".", ", yes"]))
def test_the_last_number_is_found_after_any_text(before, number, form, after):
    assert last_number(f"{before} {form.format(number)}{after}") == Decimal(number)


def test_held_out_problems_are_never_trained_on():
    train, held_out = Arithmetic().train_problems(), Arithmetic().eval_problems()
    every = {(f"What is {a} + {b}?", str(a + b)) for a in range(1, 21) for b in range(1, 21)}
    assert (len(train), len(held_out)) == (300, 100)
    assert {(each.prompt, each.answer) for each in train + held_out} == every


def test_the_example_environment_loads_from_its_file(pytestconfig):
    environment = load_environment(f"{pytestconfig.rootpath}/environments/spelling.py:Spelling")
    problem = environment.train_problems()[0]
    assert [environment.reward(problem, text) for text in ("APPLE", "Apple", "pear")] == [1.0, 0.2, 0.0]


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("arithmetics", "give one of arithmetic"),
        ("absent.py:Mine", "no file absent.py"),
        ("mine.py:Other", "defines no 'Other'"),
        ("mine.py:Mine", "define reward and train_problems"),
    ],
)
def test_a_wrong_environment_is_explained(tmp_path, monkeypatch, name, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("from grpo_trainer.envs import Environment\nclass Mine(Environment): pass\n")
    with pytest.raises(UserError, match=named):
        load_environment(name)
