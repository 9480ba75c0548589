"""Data is split and ordered as release 0.1.0 did it, and that release's cursors open."""

import hashlib
import json

import pytest

from grpo_trainer.data.order import problem_at
from grpo_trainer.envs.data_service import open_cursor
from tests.support.errors import raising


def text(at):
    return {"Question": f" It's {at % 35} é\n", "answer": f"So.\n#### {at}", "Test Cases": [at, 0.5], "id": at}


def chat(at):
    call = {"function": {"name": "f", "arguments": {f"a{at % 2}": 1}}}
    messages = [
        {"content": f'Say "{at}"', "role": ("user", "Human")[at % 2], "name": "ann"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "c"},
        {"role": ("assistant", "Assistant")[at % 3 == 0], "content": f"{at} "},
    ]
    return {"messages": messages, "tools": [{"name": "f"}], "id": at}


def verl(at):
    prompt = [{"role": "user", "content": f"Q{at}"}]
    return {"prompt": prompt, "reward_model": {"ground_truth": at / 4}, "solution": str(at), "id": at}


OWN = {"reward": ("length",)}
CASES = {
    "text": (text, "jsonl", {}),
    "text in CSV": (text, "pandas.csv", {"eval_fraction": 0.3}),
    "gsm8k": (text, "parquet", {"env": "gsm8k"}),
    "chat": (chat, "jsonl", OWN),
    "chat in Parquet": (chat, "parquet", OWN),
    "verl": (verl, "parquet", {}),
    "verl in CSV": (verl, "pandas.csv", {}),
}
# What that release's own code gives for these 40 rows: `summary`, and the fingerprint in its cursor.
RELEASED = {
    "text": ("1a835b1ef781", "19f7b51a7c1a68c3620590d85f558263d650339030c019d98279b6bf4b84463a"),
    "text in CSV": ("4cef3c1edefc", "19cdc95aa1651ee9a9dc001683fe7125eb227c51229bca9e7b479f5837a00d84"),
    "gsm8k": ("1a835b1ef781", "ece5c22c2a9601f99c96e63796700e7dd683bcbbb9fe26c689ba261457dde111"),
    "chat": ("ef8bea59c95e", "ef7ba5a1be6eb74bd5bf98c407f287afbe3870f4e2fead3af0dda0610262796b"),
    "chat in Parquet": ("ef8bea59c95e", "f7f6a14941afd88852f144bcc65bb8562021113e51753433605a848da30ca39c"),
    "verl": ("bad5b39db01c", "b5f24de7b6d493b4701d41401e6be6433c4edadf9c14d0c282216b93e66492cc"),
    "verl in CSV": ("a2af60f648f0", "3f17abfb28e69a3018a238374aae6b0611468c46c8440c711ce9c7d4c1c8ea42"),
}


def summary(task, problem_at):
    """A hash of the ids that are held out, and of those that two epochs pose."""
    posed = [problem_at(task.train, 7, index) for index in range(2 * len(task.train))]
    ids = [[int(each.columns["id"]) for each in problems] for problems in (task.held_out, posed)]
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:12]


@pytest.mark.parametrize("case", CASES)
def test_the_split_the_order_and_the_cursor_are_the_releases(saved, tmp_path, case):
    (row, writer, flags), (order, fingerprint) = CASES[case], RELEASED[case]
    task = saved(list(map(row, range(40))), writer, **flags)
    assert task.held_out and summary(task, problem_at) == order

    position = {"env_name": "", "seed": 7, "next_index": 5}
    stored = {"format_version": 1, "fingerprint": fingerprint, "given_seed": 7, "position": position}
    for name in ("same", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cursor.json").write_text(json.dumps(stored))
    assert open_cursor(task, tmp_path / "same", 7).draw("a", None) == 5
    assert json.loads((tmp_path / "same/cursor.json").read_text())["format_version"] == 2
    assert open_cursor(task, tmp_path / "same", 7).draw("b", None) == 6
    other = saved(list(map(row, range(39, -1, -1))), writer, **flags)
    for name in ("same", "other"):
        with raising("cursor_of_other_data"):
            open_cursor(other, tmp_path / name, 7)


@pytest.mark.parametrize("role", ["user", "Human", "assistant"])
def test_chats_that_are_checked_by_column_are_split_as_those_checked_by_row(saved, role):
    def row(at):
        messages = [{"content": f'It\'s "{at}"\né\\', "role": "system"}, {"content": "a", "role": role}]
        return {"prompt": messages[: 1 + at % 2], "answer": at}

    by_column, by_row = (saved(list(map(row, range(1200))), writer) for writer in ("parquet", "jsonl"))
    assert by_column.held_out == by_row.held_out
    assert by_column.environment.fingerprint() == by_row.environment.fingerprint()
