"""Rows as the demonstrations of SFT."""

import json

import pytest

from grpo_trainer.config.tasks import DataOptions, TaskOptions
from grpo_trainer.data.demonstrations import is_taught, load_demonstrations
from grpo_trainer.envs.task import load_task
from tests.support.demonstrations import chat, write_rows
from tests.support.errors import raising

QA = chat("Q", "A")
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]}
RESULT = {"role": "tool", "content": "2"}


@pytest.fixture
def read(tmp_path):
    def read(*rows, continues=False, **flags):
        options = DataOptions(data=write_rows(tmp_path / "rows.jsonl", rows), eval_fraction=0, **flags)
        return load_demonstrations(options, continues)[0]

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"messages": QA},
        {"messages": json.dumps(QA)},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"prompt": "Q", "completion": "A"},
        {"prompt": QA[:1], "completion": QA[1:]},
        {"prompt": QA[:1], "completion": "A"},
        {"Instruction": "Q", "input": "", "Output": "A"},
        {"question": "Q", "answer": "A"},
        {"problem": "Q", "solution": "A", "answer": "only the result"},
        {"prompt": "Q", "messages": QA},
        {"text": "<s>Q</s><s>A</s>", "conversations": QA},
        {"problem": "Q", "solution": "another", "answer": "only the result", "messages": QA},
    ],
    ids=lambda row: " ".join(row),
)
def test_the_usual_layouts_give_the_same_demonstration(read, row, caplog):
    [found] = read(row)
    assert (found.problem.messages, found.turns) == (QA[:1], QA[1:]) and "WARNING" not in caplog.text


def test_a_chat_teaches_every_turn_and_a_completion_only_its_own(read):
    longer = [*chat("Q", "A", "R"), CALL, RESULT, QA[1]]
    [whole], [parted] = read({"messages": longer}), read({"prompt": longer[:3], "completion": longer[3:]})
    assert (whole.problem.prompt, whole.turns) == (longer[:1], longer[1:])
    assert (parted.problem.prompt, parted.turns) == (longer[:3], longer[3:])


def calling(**function):
    return {"messages": [QA[0], CALL | {"tool_calls": [{"type": "function", "function": function}]}]}


@pytest.mark.parametrize(("given", "arguments"), [('{"x": 1.5}', {"x": 1.5}), ("", {}), (None, {})])
def test_arguments_that_are_text_as_in_openais_files_are_not_taught_in_quotes(read, given, arguments):
    [found] = read(calling(name="f", arguments=given))
    assert found.turns == calling(name="f", arguments=arguments)["messages"][1:]


def test_an_environment_reads_such_arguments_as_sft_does(tmp_path):
    messages = [*calling(name="f", arguments='{"x": 1}')["messages"], RESULT]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "answer": "2"}])
    [problem] = load_task(TaskOptions.from_flags(data=data, eval_fraction=0)).train
    assert problem.prompt[1]["tool_calls"][0]["function"]["arguments"] == {"x": 1}


def test_a_message_of_weight_0_is_only_context(read):
    messages = chat("Q", "bad", "R", "good", "S", "bad", "T", "good")
    [found] = read({"messages": [each | {"weight": 0} if each["content"] == "bad" else each for each in messages]})
    assert [each["content"] for each in found.turns if is_taught(each)] == ["good", "good"]
    assert len(found.problem.messages) + len(found.turns) == len(messages)


@pytest.mark.parametrize(("cell", "text"), [("    return 1\n", "    return 1\n"), (1.10, "1.1"), ({"a": 1}, '{"a":1}')])
def test_a_completion_keeps_its_white_space_and_may_be_no_text(read, cell, text):
    assert read({"prompt": "Q", "completion": cell})[0].turns[0]["content"] == text


def test_a_named_column_beside_whole_chats_is_only_a_reference(read):
    assert read({"messages": QA, "gold": "7"}, answer_column="gold")[0].turns == QA[1:]


def test_the_flags_name_the_columns(read):
    [found] = read({"ask": "Q", "chosen": "A", "completion": "B"}, prompt_column="ask", answer_column="chosen")
    assert (found.problem.prompt, found.turns) == ("Q", QA[1:])


@pytest.mark.parametrize(
    ("good", "bad", "code"),
    [
        ({"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": " "}, "no_completion"),
        ({"messages": QA}, {"messages": QA[:1]}, "no_completion"),
        ({"messages": QA}, {"messages": [QA[0], QA[1] | {"weight": 0.5}]}, "chat_malformed"),
        ({"prompt": QA[:1], "completion": QA[1:]}, {"prompt": QA[:1], "completion": QA}, "chat_malformed"),
        ({"prompt": QA[:1], "completion": "A"}, {"prompt": QA, "completion": "B"}, "chat_malformed"),
        ({"prompt": QA[:1], "completion": "A"}, {"prompt": QA, "completion": None}, "no_completion"),
        (calling(name="f"), calling(name="", arguments={}), "chat_malformed"),
        (calling(name="f"), calling(name="f", arguments='{"x": 1'), "chat_malformed"),
        (calling(name="f"), {"messages": [QA[0], CALL | {"tool_calls": "f(1)"}]}, "chat_malformed"),
    ],
)
def test_a_row_that_is_no_demonstration_is_refused_by_its_line(read, good, bad, code):
    with raising(code, naming="rows.jsonl, line 2"):
        read(good, bad)


@pytest.mark.parametrize(
    ("messages", "words"),
    [([*QA, QA[0]], "teach nothing"), (chat("Q", ""), "is empty"), ([QA[1], *QA], "speaks before the user")],
)
def test_a_doubtful_chat_is_told_by_its_line(read, caplog, messages, words):
    read({"messages": QA}, {"messages": messages})
    [warning] = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert "line 2" in warning and words in warning


def test_nothing_that_an_environment_evaluates_on_is_trained_on(tmp_path):
    rows = [{"prompt": f"Q{at // 2}", "messages": chat(f"Q{at // 2}", f"A{at}"), "answer": "1"} for at in range(100)]
    options = TaskOptions.from_flags(data=write_rows(tmp_path / "rows.jsonl", rows), reward=("exact",))
    train, held_out = (
        [each.problem.messages for each in split] for split in load_demonstrations(options.dataset, False)
    )
    assert held_out == [each.messages for each in load_task(options).held_out] and len(held_out) == 10
    assert len(train) == 90 and not any(each in train for each in held_out)
