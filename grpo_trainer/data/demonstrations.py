"""Reads rows as demonstrations: a prompt, and the turns that the model is to write after it."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo_trainer.base.logs import NEWS
from grpo_trainer.config.tasks import DataOptions
from grpo_trainer.data import chats
from grpo_trainer.data.layout import HEAD_ROWS, Layout, Note
from grpo_trainer.data.problems import Split, warn_of
from grpo_trainer.data.sources import load_splits
from grpo_trainer.data.tables import Column, LazyList, Row, Table, placed
from grpo_trainer.data.values import json_value, object_in, text_of
from grpo_trainer.errors import UserError
from grpo_trainer.wire.problems import Messages, Problem

log = logging.getLogger(__name__)

CHAT_COLUMNS = ("messages", "conversations", "conversation")
COMPLETION_COLUMNS = ("completion", "response", "output", "solution")
"""These come before the usual columns of answers, which tend to hold only the final result."""


@dataclass(frozen=True)
class Demonstration:
    """One row of --algorithm sft."""

    problem: Problem
    """What an environment would pose."""
    turns: Messages
    """All that follows the prompt, from one of the assistant's messages to another."""
    place: str


def is_taught(message: dict[str, Any]) -> bool:
    """True for an assistant's message, unless it has the weight 0, as in OpenAI's files."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def load_demonstrations(
    options: DataOptions, continues: bool, reads_held_out: bool = True, images: bool = False
) -> tuple[Sequence[Demonstration], Sequence[Demonstration]]:
    """Those to train on, and those held out. The split is an environment's, which thus evaluates on no trained row."""
    splits = _splits(options, continues, images)
    readers: dict[Table, _Reader] = {}

    def demonstrations(split: Split) -> Sequence[Demonstration]:
        if (table := split.layout.table) not in readers:
            readers[table] = _Reader(table, options, continues, images)
            readers[table].check(len(split.answers))
        return LazyList(readers[table].demonstration, split.rows)

    return demonstrations(splits[0]), demonstrations(splits[1]) if reads_held_out else []


def steps_for_epochs(options: DataOptions, continues: bool, epochs: float, rows_a_step: int, images: bool) -> int:
    """The number of whole steps, and at least one."""
    return max(int(epochs * len(_splits(options, continues, images)[0].rows) / rows_a_step), 1)


def require_demonstrations(options: DataOptions) -> str:
    """Refuse flags that name none. Returns --data."""
    if options.data is None or options.data_url:
        cause = "--algorithm sft needs demonstrations, which the trainer reads itself"
        raise UserError(cause, "give --data a file, a folder or a hub name", code="flag_missing")
    return options.data


def _splits(options: DataOptions, continues: bool, images: bool) -> tuple[Split, Split]:
    train, held_out = load_splits(require_demonstrations(options), options, continues, quietly=True, images=images)
    if not len(train.rows):
        raise UserError(f"{options.data} leaves no row to train on", "lower --eval-fraction", code="no_problems")
    return train, held_out


class _Reader:
    """Makes demonstrations of one table's rows."""

    def __init__(self, table: Table, options: DataOptions, continues: bool, images: bool) -> None:
        self._table, self._continues = table, continues
        head = [table.row(at) for at in range(min(len(table), HEAD_ROWS))]

        def first_of(names: Sequence[str]) -> str | None:
            return next((name for name in names if Column.find(table, head, name)), None)

        # Many data sets repeat a chat's first question in a column of its own.
        names_completion = bool(options.answer_column or first_of(["completion"]))
        columns = {
            "prompt_column": options.prompt_column or (None if names_completion else first_of(CHAT_COLUMNS)),
            "answer_column": options.answer_column or first_of(COMPLETION_COLUMNS),
        }
        self._layout = Layout(table, head, options.with_flags(**columns), continues=True, images=images)
        is_chat = self._layout.prompt and self._layout.prompt.name in CHAT_COLUMNS
        self._needs_completion = names_completion and (continues or not is_chat)

    def check(self, count: int) -> None:
        """Refuse the first of `count` rows that is no demonstration, and warn once of each kind of doubt."""
        table, layout, whole_chats = self._table, self._layout, 0
        doubts: dict[str, list[int]] = defaultdict(list)
        if count < len(table):
            doubts["it is a row of totals, and is left out"].append(count)
        for at, row in zip(range(count), table.scan(layout.needed_names()), strict=False):
            notes: list[str] = []
            try:
                prompt, _ = layout.check(row, notes.append)
                self._parted(prompt, row, notes.append)
                whole_chats += self._is_whole(prompt, row)
            except UserError as error:
                raise placed(table.place(at), error) from None
            for note in notes:
                doubts[note].append(at)
        prompts = f"'{layout.prompt.name}'" if layout.prompt else "'nums' and 'target'"
        found = [f"{whole_chats} chats from {prompts}"] if whole_chats else []
        if layout.answer and whole_chats < count:
            found.append(f"{count - whole_chats} prompts from {prompts}, with completions from '{layout.answer.name}'")
        log.info("from %s on: %s", table.place(0), " and ".join(found), extra=NEWS)
        warn_of(layout, doubts)

    def demonstration(self, at: int) -> Demonstration:
        problem = self._layout.problem(row := self._table.row(int(at)))
        prompt, turns = self._parted(problem.messages if problem.images else problem.prompt, row, lambda _: None)
        return Demonstration(replace(problem, prompt=prompt, images=[]), turns, self._table.place(int(at)))

    def _is_whole(self, prompt: str | Messages, row: Row) -> bool:
        """True for a chat that holds what is to be learned. A column of answers beside it is then only a reference."""
        if isinstance(prompt, str) or self._needs_completion:
            return False
        return prompt[-1]["role"] == "assistant" or not (self._layout.answer and text_of(self._layout.answer.of(row)))

    def _parted(self, prompt: str | Messages, row: Row, note: Note) -> tuple[str | Messages, Messages]:
        """The prompt, and the turns after it."""
        if isinstance(prompt, list) and self._is_whole(prompt, row):
            asked = next((at for at, each in enumerate(prompt) if each["role"] in ("user", "tool")), 0)
            start = next((at for at, each in enumerate(prompt) if at > asked and is_taught(each)), len(prompt))
            prompt, turns = prompt[:start], prompt[start:]
            if turns and any(map(is_taught, prompt)):
                note("its assistant speaks before the user does, and that message is not trained on")
        else:
            turns = self._completion(row)
            if turns and isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and not self._continues:
                raise UserError(
                    "its prompt closes with an assistant's message, and it has a completion too",
                    "if the completion goes on with that message, pass --prompt-format continue",
                    code="chat_malformed",
                )
        if weights := [each["weight"] for each in turns if each.get("weight", 1) not in (0, 1)]:
            raise UserError(f"a message has the weight {weights[0]!r:.20}", "give 0 or 1", code="chat_malformed")
        taught = [at for at, each in enumerate(turns) if is_taught(each)]
        if not taught:
            raise UserError(
                "it has no completion, and no assistant's message to learn from",
                "fill it in, remove the row, or name the column of completions with --answer-column",
                code="no_completion",
            )
        if taught[-1] < len(turns) - 1:
            note("its last messages come after all that is trained on, so they teach nothing")
        if any(not (chats.content_text(turns[at]).strip() or turns[at].get("tool_calls")) for at in taught):
            note("one of its assistant's messages is empty, which teaches the model to say nothing")
        return prompt, list(map(_with_checked_calls, turns[: taught[-1] + 1]))

    def _completion(self, row: Row) -> Messages:
        """A cell's messages, as TRL has them, or its text as one. White space counts, as in code."""
        cell = self._layout.answer.of(self._layout.cells(row)) if self._layout.answer else None
        messages = (chats.chat_in(cell) if isinstance(cell, str) else [cell] if isinstance(cell, dict) else cell) or []
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            text = cell if isinstance(cell, str) else text_of(cell)
            return [{"role": "assistant", "content": text}] if text.strip() else []
        _, *turns = chats.read_chat([{"role": "user", "content": ""}, *messages])
        if turns[0]["role"] != "assistant":
            raise UserError(
                f"its completion begins with a {turns[0]['role']}'s message",
                "if that column holds the whole chat, name it with --prompt-column",
                code="chat_malformed",
            )
        return turns


def _with_checked_calls(message: dict[str, Any]) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return message
    return message | {"tool_calls": list(map(_checked_call, calls if isinstance(calls, list) else [calls]))}


def _checked_call(call: Any) -> dict[str, Any]:
    """Refuse a call without a name, or with arguments that are no object."""
    if isinstance(call, dict) and "function" in call:
        return call | {"function": _checked_call(call["function"])}
    if not (isinstance(call, dict) and isinstance(call.get("name"), str) and call["name"].strip()):
        raise UserError(f"the tool call {call!r:.40} has no name", "give it one", code="chat_malformed")
    arguments = object_in(call.get("arguments") or {})
    if not isinstance(arguments, dict):
        cause = f"the arguments of its call of {call['name']!r:.40} are {arguments!r:.40}"
        raise UserError(cause, "give a JSON object", code="chat_malformed")
    return call | {"arguments": json_value(arguments)}


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        {"from", "value"} <= value.keys() or ("role" in value and bool({"content", "tool_calls"} & value.keys()))
    )
