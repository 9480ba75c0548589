"""A row's chat, tools and columns reach the problem whole, however the file was written."""

import json

import datasets
import pytest

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.data.values import object_in
from grpo_trainer.envs.task import load_task
from tests.support.errors import raising
from tests.unit.data.conftest import WRITERS

OWN = {"reward": ("reward.py:reward",)}
QUESTION = {"role": "user", "content": 'It\'s "cold" in Oslo?\n\\ é'}
PREFILL = {"role": "assistant", "content": "Working:\n<think>"}


def tool(name, **properties):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [tool("weather", city="string"), tool("add", a="number")]
AGENT = [
    {"role": "developer", "content": "Use tools."},
    QUESTION | {"name": "ann"},
    {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": [call("weather", city="Oslo")]},
    {"role": "tool", "content": "7 C", "tool_call_id": "c1"},
    {"role": "assistant", "content": "", "tool_calls": [call("add", a=1.5)]},
    {"role": "tool", "content": "8.5", "tool_call_id": "c2"},
]


@pytest.mark.parametrize("writer", WRITERS)
def test_messages_and_tools_pass_whole(saved, writer):
    row = {"prompt": AGENT, "answer": "x", "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    other = row | {"prompt": [QUESTION], "tools": [], "chat_template_kwargs": {"effort": "low"}}
    task = saved([row, other], writer)
    assert [each.prompt for each in task.train] == [AGENT, [QUESTION]]
    variables = [each.chat_template_kwargs for each in task.train]
    assert variables == [{"enable_thinking": False, "tools": TOOLS}, {"effort": "low"}]
    assert len(task.train[0].columns["tools"]) == 2 and task.column_uses["tools"] == "tools"


def test_a_null_that_a_json_file_means_is_kept(saved):
    chat = [QUESTION, {"role": "assistant", "tool_calls": [call("add", a=None)]}, {"role": "tool", "content": {"a": 1}}]
    tools = [{"name": "add", "parameters": {"properties": {"a": {"default": None}}}}]
    [problem] = saved([{"prompt": chat, "tools": tools}], **OWN).train
    assert (problem.prompt, problem.chat_template_kwargs) == (chat, {"tools": tools})


def test_arrows_json_columns_are_decoded_and_its_pictures_are_not(tmp_path, warned):
    kinds = {"prompt": datasets.List(datasets.Json()), "image": datasets.Image()}
    rows = [{"prompt": AGENT, "image": {"bytes": b"no picture", "path": None}}]
    datasets.Dataset.from_list(rows, datasets.Features(kinds)).to_parquet(tmp_path / "a.parquet")
    [problem] = load_task(TaskOptions.from_flags(data=str(tmp_path / "a.parquet"), **OWN)).train
    assert problem.prompt == AGENT and problem.columns["image"]["bytes"]
    assert "the model will not see the column 'image'" in warned()


@pytest.mark.parametrize("writer", ["jsonl", "parquet"])
def test_text_parts_pass_and_roles_may_have_any_case(saved, writer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "lang": "en"}]
    chat = [{"role": role, "content": parts} for role in ("SYSTEM", "Human", "Assistant")]
    [problem] = saved([{"messages": chat}], writer).train
    assert problem.prompt == [{"role": "system", "content": parts}, {"role": "user", "content": parts}]
    assert problem.answer == "ab"


@pytest.mark.parametrize("writer", WRITERS)
def test_sharegpt_with_llama_factorys_columns(saved, writer):
    turns = [("human", "Oslo?"), ("function_call", json.dumps(call("weather", city="Oslo")["function"]))]
    turns += [("observation", "7 C"), ("gpt", "7")]
    conversation = [{"from": role, "value": text} for role, text in turns]
    row = {"id": 1, "conversations": conversation, "system": "Be brief.", "tools": json.dumps([TOOLS[0]["function"]])}
    task = saved([row], writer)
    assert task.train[0].prompt == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [call("weather", city="Oslo")]},
        {"role": "tool", "content": "7 C"},
    ]
    assert (task.train[0].answer, task.train[0].chat_template_kwargs) == ("7", {"tools": TOOLS[:1]})
    assert task.column_uses == {"id": "", "conversations": "prompt", "system": "system prompt", "tools": "tools"}


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ({"role": "narrator", "content": "a"}, "role_unknown"),
        ({"from": "narrator", "value": "a"}, "role_unknown"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, "part_not_text"),
        ({"role": "user", "content": None}, "chat_malformed"),
        ({"role": "user", "content": 3}, "chat_malformed"),
        ({"from": "function_call", "value": "weather()"}, "chat_malformed"),
        ("a", "chat_malformed"),
    ],
)
def test_a_message_that_cannot_be_used_is_refused_with_its_line(saved, message, code):
    with raising(code, naming="line 2"):
        saved([{"prompt": [QUESTION]}, {"prompt": [message, QUESTION]}], **OWN)


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        ({"tools": ["hammer"]}, "line 2: its column 'tools' is no list of schemas"),
        ({"chat_template_kwargs": "none"}, "line 2: its chat_template_kwargs is no object"),
        ({"Image URL": "a.png"}, "will not see the column 'Image URL'"),
        ({"system": "Be brief."}, "will not see the column 'system'"),
        ({"Context": "A passage."}, "will not see the column 'Context'; if it should, join it"),
        ({"functions": [{"name": "f"}]}, "will not see the column 'functions'"),
        ({"prompt": '[{"role": "user", "content": "cut'}, "line 2: its prompt begins as a chat does"),
        ({"prompt": [{"role": "user", "content": ""}]}, "line 2: its chat's question is empty"),
        ({"weight": float("nan")}, "line 2: it holds NaN"),
    ],
)
def test_what_the_model_will_not_get_is_warned_of(saved, warned, cells, warning):
    saved([{"prompt": "a"}], **OWN)
    assert not warned()
    problem = saved([{"prompt": "a"}, {"prompt": "b"} | cells], **OWN).train[1]
    assert warning in warned() and not problem.chat_template_kwargs
    assert cells.keys() - {"prompt"} <= problem.columns.keys()


def test_a_closing_assistant_message_stays_only_under_continue(saved, warned):
    rows = [{"prompt": [QUESTION, PREFILL], "answer": "7"}, {"prompt": [QUESTION], "answer": "8"}]
    assert [each.prompt for each in saved(rows, prompt_format="continue").train] == [[QUESTION, PREFILL], [QUESTION]]
    assert saved([{"prompt": [QUESTION, PREFILL]}], prompt_format="continue", **OWN).train[0].answer == ""
    assert saved([{"prompt": [QUESTION, PREFILL]}]).train[0].answer == PREFILL["content"] and not warned()
    assert saved(rows).train[0].prompt == [QUESTION]
    assert "line 1: its chat closes" in warned() and "--prompt-format continue" in warned()


@pytest.mark.parametrize(
    ("given", "text"), [(7, "7"), (0.5, "0.5"), (False, "false"), (["a", "b"], '["a","b"]'), ({"a": 1}, '{"a":1}')]
)
@pytest.mark.parametrize("writer", ["jsonl", "parquet"])
def test_an_answer_keeps_its_own_type_beside_its_text(saved, writer, given, text):
    for cells in ({"Answer": given}, {"reward_model": {"ground_truth": given}}):
        [problem] = saved([{"prompt": "a", "testCases": [1]} | cells], writer, **OWN).train
        assert (problem.answer, repr(problem.as_given)) == (text, repr({"answer": given}))
        assert problem.columns == {"testcases": [1], "testCases": [1]} | cells


def test_a_csv_cell_is_a_number_only_if_json_reads_one_and_its_white_space_is_kept(task):
    found = task("a.csv", 'prompt,answer\n" Q:\n",7\nA: ,2.5\na,007\na,1.10\na,true\na,NaN\n', **OWN).train
    given = [{"prompt": " Q:\n", "answer": 7}, {"prompt": "A: ", "answer": 2.5}, {}, {"answer": 1.1}, {}, {}]
    assert [each.as_given for each in found] == given and [each.prompt for each in found[:2]] == ["Q:", "A:"]


def test_an_empty_answer_loads_only_for_ones_own_reward(saved):
    rows = [{"prompt": "a", "answer": "7"}, {"prompt": "b", "answer": None}, {"prompt": "c"}]
    assert [(each.answer, each.as_given) for each in saved(rows, **OWN).train] == [("7", {}), ("", {}), ("", {})]
    for reward in [(), ("exact",), ("reward.py:reward", "math")]:
        with raising("cell_empty", naming="line 2"):
            saved(rows, reward=reward)


def test_a_csv_files_footer_is_named_though_ones_own_reward_may_go_without_an_answer(task, warned):
    assert len(task("a.csv", "prompt,answer\na,1\nExported on Monday\n", **OWN).train) == 2 and "line 3" in warned()


def test_objects_in_a_csv_file_stay_text_unless_pandas_evidently_wrote_them(saved, warned):
    row = {"prompt": [QUESTION], "reward_model": {"ground_truth": "7"}, "extra_info": {"ids": [1, 2]}}
    assert saved([row], "datasets.csv").train == saved([row]).train and not warned()
    [problem] = saved([{"prompt": "a", "answer": 1, "ids": [1, 2]}], "pandas.csv").train
    assert problem.columns == {"ids": "[1, 2]"} and "'ids' as text" in warned()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("['a' 'b'\n \"it's\"]", ["a", "b", "it's"]),
        ("[ 1 -2  3]", [1, -2, 3]),
        ("[1. 2.5]", [1, 2.5]),
        ("{'a': array(['x', 'y'], dtype=object), 'b': np.int64(3), 'c': nan}", {"a": ["x", "y"], "b": 3, "c": None}),
        *((each, each) for each in ("[1 2 ... 9]", "[a, b]", "{1, 2}", "[1, 2) or [3]", "[__import__('os')]", "[1")),
    ],
)
def test_objects_are_read_as_python_and_numpy_print_them(text, value):
    assert object_in(text) == value


@pytest.mark.parametrize("writer", ["datasets.csv", "pandas.csv"])
def test_a_list_of_answers_in_a_cell_is_a_list_and_a_column_of_json_stays_text(saved, writer):
    row = {"prompt": [QUESTION], "answer": ["Paris", "City of Light"], "tests": '{"in": "a"}', "sizes": [1, 2]}
    [problem] = saved([row], writer, **OWN).train
    assert (problem.as_given["answer"], problem.columns) == (row["answer"], {"tests": row["tests"], "sizes": [1, 2]})


def test_an_older_function_call_becomes_a_tool_call_and_a_messages_images_are_refused(saved):
    older = {"role": "assistant", "content": None, "function_call": call("add", a=1)["function"]}
    [problem] = saved([{"prompt": [QUESTION, older, {"role": "function", "content": "1"}]}], **OWN).train
    assert problem.prompt[1] == {"role": "assistant", "content": None, "tool_calls": [call("add", a=1)]}
    with raising("part_not_text", naming="line 1"):
        saved([{"prompt": [QUESTION | {"images": ["a.png"]}]}], **OWN)
