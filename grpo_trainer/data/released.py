"""How release 0.1.0 read a row. Its runs' held-out splits, and its cursors, are hashes of that reading."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from grpo_trainer.data.layout import ANSWER_COLUMNS, HEAD_ROWS, RESERVED, Layout
from grpo_trainer.data.tables import Column, column_key
from grpo_trainer.data.values import json_value, text_of
from grpo_trainer.wire.problems import Messages, Problem


def released_prompt(cell: Any) -> tuple[str | Messages | None, str]:
    """The prompt, or None if the release refused it; and the closing assistant message that was taken off it."""
    if isinstance(cell, str) and '"role"' in cell and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if not isinstance(cell, list):
        return text_of(cell) or None, ""
    messages = []
    for each in cell:
        if not (isinstance(each, dict) and type(each.get("role")) is type(each.get("content")) is str):
            return None, ""
        messages.append({"role": each["role"], "content": each["content"]})
    if messages and messages[-1]["role"] == "assistant":
        return messages[:-1], messages[-1]["content"]
    return messages, ""


def released_problems(layout: Layout, chosen: Iterable[bool]) -> Iterator[Problem]:
    """The problems that the release made of the chosen rows."""
    table, answers = layout.table, layout.answer
    head = [table.row(at) for at in range(min(len(table), HEAD_ROWS))]
    if answers and answers.members and isinstance(head[0].get(answers.spellings[0]), str):  # It read no such text.
        plain = (Column.find(table, head, name) for name in ANSWER_COLUMNS if "." not in name)
        answers = next(filter(None, plain), None)
    for row, is_chosen in zip(map(layout.cells, table.scan(table.names)), chosen, strict=True):
        if is_chosen:
            prompt, closing = released_prompt(layout.prompt.of(row) if layout.prompt else None)
            cells = {column_key(name): cell for name, cell in row.items()}
            columns = json_value({name: cell for name, cell in cells.items() if name not in RESERVED})
            yield Problem(prompt or "", text_of(answers.of(row)) if answers else closing, columns)


def released_fields(problem: Problem) -> dict[str, Any]:
    """The three fields that a problem then had."""
    return {"prompt": problem.prompt, "answer": problem.answer, "columns": problem.columns}


def released_fingerprint(problems: Iterable[Problem]) -> str:
    """The hash of the problems as one JSON list."""
    digest = hashlib.sha256(b"[")
    for at, each in enumerate(problems):
        digest.update(b"," * bool(at) + msgspec.json.encode(released_fields(each)))
    digest.update(b"]")
    return digest.hexdigest()
