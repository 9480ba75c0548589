"""Makes problems of rows: finds the prompt and the answer, and keeps the other columns for the grader."""

import json
import logging
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from grpo_trainer.base.logs import NEWS
from grpo_trainer.config.tasks import DataOptions
from grpo_trainer.data.tables import Row, column_key
from grpo_trainer.errors import UserError
from grpo_trainer.wire.problems import Problem

log = logging.getLogger(__name__)

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "instruction", "query", "input", "text")
ANSWER_COLUMNS = (
    "reward_model.ground_truth",  # verl's.
    "reward_spec.ground_truth",  # SkyRL's.
    *("answer", "ground_truth", "final_answer", "expected_answer", "correct_answer"),
    *("solution", "target", "label", "output", "completion", "response"),
)
_RESERVED = ("prompt", "answer", "completion", "completion_ids")
_ABSENT = object()
_ENCODER = msgspec.json.Encoder(enc_hook=str, decimal_format="number")


def known_columns(options: DataOptions) -> set[str]:
    given = [column_key(each) for each in (options.prompt_column, options.answer_column) if each]
    return {*PROMPT_COLUMNS, *ANSWER_COLUMNS, *given}


def problems_of(rows: list[Row], options: DataOptions) -> list[tuple[Row, Problem]]:
    """Find the prompt's and the answer's columns, and make a problem of each row."""
    prompt_column = _column(rows, options.prompt_column, PROMPT_COLUMNS, "--prompt-column")
    answer_column = _column(rows, options.answer_column, ANSWER_COLUMNS, "--answer-column")
    if prompt_column is None:
        raise UserError(
            f"{rows[0].place}: of {_names(rows[0])}, none is a usual prompt",
            "name it with --prompt-column",
            code="column_missing",
        )
    if prompt_column == "instruction" and not options.prompt_column and any(_has(row, "input") for row in rows):
        raise UserError(
            f"{rows[0].place}: the prompt is split into instruction and input",
            "join them, or pass --prompt-column",
            code="prompt_split",
        )
    answers = f"answers from '{answer_column}'" if answer_column else "no column of answers (see --answer-column)"
    log.info("from %s on: prompts from '%s', and %s", rows[0].place, prompt_column, answers, extra=NEWS)
    return [(row, _problem(row, prompt_column, answer_column)) for row in rows]


def _column(rows: list[Row], given: str | None, usual: tuple[str, ...], flag: str) -> str | None:
    names = [given] if given else usual
    found = next((name for name in names if any(_cell(row, name) is not _ABSENT for row in rows[:100])), None)
    if given and not found:
        raise UserError(
            f"{rows[0].place}: there is no column '{given}', only {_names(rows[0])}",
            f"check {flag}",
            code="column_missing",
        )
    return found


def _problem(row: Row, prompt_column: str, answer_column: str | None) -> Problem:
    for column in filter(None, (prompt_column, answer_column)):
        if not _has(row, column):
            raise UserError(f"{row.place}: its {column} is empty", "fill it in, or remove the row", code="cell_empty")
    prompt, answer = _prompt(row, _cell(row, prompt_column)), _text(_cell(row, answer_column)) if answer_column else ""
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":  # It would give the answer away.
        prompt, answer = prompt[:-1], answer or prompt[-1]["content"]
    # A grader's arguments cannot have capitals or spaces that the file happens to have.
    others = {column_key(name): value for name, value in row.cells.items()}
    kept = {name: value for name, value in others.items() if name not in _RESERVED}
    return Problem(prompt, answer, msgspec.json.decode(_ENCODER.encode(kept)))


def _prompt(row: Row, value: Any) -> str | list[dict[str, str]]:
    if isinstance(value, str) and value.lstrip().startswith("[") and '"role"' in value:  # A chat in a CSV cell.
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, list | dict):
        return _text(value)
    try:
        messages = msgspec.convert(value, list[_Message])
    except msgspec.ValidationError as error:
        raise UserError(
            f"{row.place}: its prompt is no chat ({error})",
            "give each message a role and a text",
            code="chat_malformed",
        ) from None
    if not any(each.role != "assistant" for each in messages):
        raise UserError(
            f"{row.place}: its chat has no question", "fill it in, or remove the row", code="chat_malformed"
        )
    return msgspec.to_builtins(messages)


class _Message(msgspec.Struct):
    role: str
    content: str


def _text(value: Any) -> str:
    if isinstance(value, float | Decimal) and abs(Decimal(str(value)).adjusted()) < 100:
        return format(Decimal(str(value)), "f")
    if isinstance(value, list) and len(value) == 1:
        return _text(value[0])
    if isinstance(value, str):
        return value.strip()
    return _ENCODER.encode(value).decode()


def _has(row: Row, column: str) -> bool:
    value = _cell(row, column)
    return (
        value is not _ABSENT and value is not None and value == value and _text(value) != ""
    )  # NaN is unequal to itself.


def _cell(row: Row, column: str) -> Any:
    """A dot reaches into a nested object."""
    for names in ([column], column.split(".")):
        value: Any = row.cells
        for name in names:
            cells = {column_key(key): each for key, each in value.items()} if isinstance(value, dict) else {}
            value = cells.get(column_key(name), _ABSENT)
        if value is not _ABSENT:
            break
    return value


def _names(row: Row) -> str:
    return ", ".join(f"'{name:.30}'" for name in row.cells)
