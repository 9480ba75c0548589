"""A value that no other process could be sent is refused with its line, and any other comes through unchanged."""

import json

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from grpo_trainer.data.values import object_in
from grpo_trainer.envs import Problem
from grpo_trainer.envs.task import _checked
from grpo_trainer.wire import limits
from tests.support.errors import raising

GOOD = '{"prompt": "a", "answer": 1}'
BAD = [
    (r'"cut \ud83d"', "half_a_character"),
    (r'{"\ude00": 1}', "half_a_character"),
    ("9" * 5000, "number_out_of_range"),
    ("1e400", "number_out_of_range"),
    ("1e-99999999999999999999", "number_out_of_range"),
    ("[" * 150 + "]" * 150, "nested_too_deep"),
    ("[" * 100_000 + "]" * 100_000, "nested_too_deep"),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@pytest.mark.parametrize("column", ["prompt", "answer", "other"])
@pytest.mark.parametrize(("value", "code"), BAD, ids=lambda each: each[:16])
def test_a_bad_value_gets_its_line(task, column, value, code):
    bad = f'{GOOD[:-1]}, "{column}": {value}}}'
    with raising(code, naming="line 2"):
        task("a.jsonl", f"{GOOD}\n{bad}\n{GOOD}")
    for whole in ("[{}]", '{{"data": [{}]}}'):
        with raising(code, naming="(line|row) 2"):
            task("a.json", whole.format(f"{GOOD},\n{bad},\n{GOOD}"))


@pytest.mark.parametrize(("value", "code"), BAD[:6], ids=lambda each: each[:16])
def test_so_does_one_in_a_chat_that_a_cell_holds_as_text(saved, value, code):
    with raising(code, naming="line 3"):
        chat = f'[{{"role": "user", "content": "a", "x": {value}}}]'
        saved([{"prompt": "a", "answer": 1}, {"prompt": chat, "answer": 1}], "pandas.csv")


def test_a_whole_emoji_and_a_long_number_in_a_csv_file_are_fine(task):
    assert task("a.jsonl", r'{"prompt": "\ud83d\ude00", "answer": 1}').train[0].prompt == "\U0001f600"
    [problem] = task("a.csv", "prompt,answer\na," + "9" * 5000).train
    assert (problem.answer, problem.as_given) == ("9" * 5000, {})


@pytest.mark.parametrize("limit", ["TEXT_FILE_BYTES", "COLUMNS", "ROW_CHARACTERS"])
@pytest.mark.parametrize(("name", "content"), [("a.jsonl", GOOD), ("a.csv", "prompt,answer\na,1")])
def test_a_file_past_a_limit_of_size_is_refused(task, monkeypatch, limit, name, content):
    monkeypatch.setattr(limits, limit, 1)
    with raising("data_too_large", naming=name):
        task(name, content)


def test_an_environments_own_problem_with_half_an_emoji_is_refused():
    with raising("problem_invalid"):
        _checked([Problem("\ud83d")])


@seed(0)
@given(st.lists(VALUES) | st.dictionaries(st.text(), VALUES))
def test_any_value_is_read_back_from_its_json_and_from_what_python_prints(value):
    for text in (json.dumps(value), repr(value)):
        assert json.loads(json.dumps(object_in(text), default=float)) == value
