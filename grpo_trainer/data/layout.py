"""Finds what a table's columns are for, and makes a problem of a row."""

import re
from collections.abc import Callable
from typing import Any

from grpo_trainer.base.pictures import require_whole
from grpo_trainer.config.tasks import DataOptions
from grpo_trainer.data import chats
from grpo_trainer.data.images import IMAGE_COLUMNS, image_at, images_found, images_of, is_stored_file, may_be_image
from grpo_trainer.data.tables import Column, Row, Table, column_key
from grpo_trainer.data.values import (
    check_value,
    is_json_text,
    is_python_text,
    json_value,
    number_in,
    object_in,
    text_of,
)
from grpo_trainer.errors import UserError
from grpo_trainer.wire import limits
from grpo_trainer.wire.images import IMAGES_A_SAMPLE, Image, image_part, source_of, with_image_parts, with_images_placed
from grpo_trainer.wire.problems import Messages, Problem

PROMPT_COLUMNS = (
    *("prompt", "question", "problem", "messages", "instruction", "query", "input", "text"),
    *("conversations", "conversation"),
)
GROUND_TRUTHS = ("reward_model.ground_truth", "reward_spec.ground_truth")
"""verl's, and SkyRL's."""
ANSWER_COLUMNS = (
    *GROUND_TRUTHS,
    *("answer", "ground_truth", "final_answer", "expected_answer", "correct_answer"),
    *("solution", "target", "label", "output", "completion", "response"),
)
RESERVED = ("prompt", "answer", "completion", "completion_ids")
"""A grader's own arguments."""
COUNTDOWN = (
    "Write an expression that equals {target}, using each of the numbers {numbers} exactly once, with +, -, *, / and "
    "brackets. Reason step by step, then give the expression alone between <answer> and </answer>."
)
UNSEEN_REMEDIES = {
    **dict.fromkeys(("system", "system_prompt"), "put it in the chat, or pass --system-prompt"),
    **dict.fromkeys(IMAGE_COLUMNS, "it needs a vision model, and a server with --images"),
    "context": "if it should, join it to the prompt",
    "functions": "if it should, name the column 'tools'",
}
"""Columns that other programs show to the model."""
OTHER_MEDIA_REMEDY = "a vision model sees only a column 'image' or 'images'"
HEAD_ROWS = 100
Note = Callable[[str], None]
"""Takes a warning about the row that is being read."""
_MEDIA = re.compile(r"(?:\w+_)?(?:image|img|picture|photo|video|audio)s?(?:_(?:\d+|urls?|paths?|files?|bytes|base64))?")


def known_columns(options: DataOptions) -> set[str]:
    given = [column_key(each) for each in (options.prompt_column, options.answer_column) if each]
    return {*PROMPT_COLUMNS, *ANSWER_COLUMNS, *given}


class Layout:
    """The columns that a table's problems are made of. Errors about a row leave its place to the caller."""

    def __init__(
        self, table: Table, head: list[Row], options: DataOptions, continues: bool, images: bool | None = False
    ) -> None:
        """Columns are looked for in the rows of `head`. With `continues`, a chat keeps a closing assistant message.

        `images` says whether the model sees any. If that is None, the first one raises `images_found`.
        """
        self.table, self._head, self._continues, self._images = table, head, continues, images
        # In any row, and not only in `head`, since a file may begin with its problems of text alone.
        spelt = {name: tuple(each for each in table.names if column_key(each) == name) for name in IMAGE_COLUMNS}
        self.image_columns = [Column(*each) for each in spelt.items() if each[1] and images is not False]
        self._whole_images: set[str] = set()
        self.prompt = self._find(options.prompt_column, PROMPT_COLUMNS, "--prompt-column")
        self.answer = self._find(options.answer_column, ANSWER_COLUMNS, "--answer-column")
        self._target, self._tools, self._variables = map(self._column, ("target", "tools", "chat_template_kwargs"))
        self._numbers = self._target and self._column("nums")
        if not (self.prompt or self._numbers):
            raise UserError(
                f"of {self._names()}, none is a usual prompt", "name it with --prompt-column", code="column_missing"
            )
        is_instruction = self.prompt and self.prompt.name == "instruction" and not options.prompt_column
        self._input = self._column("input") if is_instruction else None
        first = self.prompt.of(head[0]) if self.prompt else None
        chat = chats.chat_in(first) if isinstance(first, str) else first
        self._is_sharegpt = isinstance(chat, list) and (
            chats.is_sharegpt(chat) or bool(self.prompt and self.prompt.name.startswith("conversation"))
        )
        self._system = self._column("system") if self._is_sharegpt else None
        self._has_tools = False

        # Text stays text, which a reward may parse, unless the file shows that pandas made text of all its objects.
        holders = [head[0].get(each) for each in self.answer.spellings] if self.answer and self.answer.members else []
        by_pandas = not self.prompt or any(map(is_python_text, [first if chat else None, *holders]))
        read_apart = [each for each in (self.prompt, self.answer) if each and not each.members]
        as_text = set(filter(self._holds_objects_as_text, table.names))
        answers = self.answer.spellings if self.answer and not self.answer.members else ()
        self._answer_is_object = not as_text.isdisjoint(answers) and any(
            is_python_text(cell) or (by_pandas and not is_json_text(cell)) for cell in self._cells_of(answers[0])
        )
        as_text -= {name for each in read_apart for name in each.spellings}
        self._decoded = {name for name in as_text if by_pandas and not any(map(is_json_text, self._cells_of(name)))}
        self.left_as_text = sorted(as_text - self._decoded - set(self.needed_names()))

    @property
    def is_countdown(self) -> bool:
        """True if a target is to be reached from some numbers, so that the answer is no text to compare with."""
        truth = self.answer and self.answer.of(self._head[0])
        if isinstance(truth, dict):
            return "target" in truth and bool({"numbers", "nums"} & truth.keys())
        return self.prompt is None

    def needed_names(self) -> list[str]:
        """The columns that `check` reads."""
        columns = [self.prompt, self.answer, self._tools, self._variables, self._system, self._input]
        columns += self.image_columns
        columns += [] if self.prompt else [self._numbers, self._target]
        return list({name for each in columns if each for name in each.spellings} | self._decoded)

    def uses(self) -> dict[str, str]:
        """What each column is used as, or "" if it is only offered to graders. It is known once rows are checked."""
        named = [(self.prompt, "prompt"), (self.answer, "answer"), (self._system, "system prompt")]
        named += [(self._tools if self._has_tools else None, "tools"), (self._variables, "chat template variables")]
        named += [] if self.prompt else [(self._numbers, "prompt"), (self._target, "prompt")]
        named += [(each, "image") for each in self.image_columns]
        uses = {
            name: " and ".join(use for column, use in named if column and name in column.spellings)
            for name in self.table.names
        }
        lost = "nothing, as graders have an argument of this name"
        return {name: use or (lost if name in RESERVED else "") for name, use in uses.items()}

    def unseen_names(self) -> list[str]:
        """Columns that look meant for the model, which it will not see."""
        return [
            name
            for name, use in self.uses().items()
            if not use and (cells := [cell for row in self._head if (cell := row.get(name))])
            if _MEDIA.fullmatch(key := column_key(name)) or key in UNSEEN_REMEDIES or is_stored_file(cells[0])
        ]

    def check(self, row: Row, note: Note) -> tuple[str | Messages, str]:
        """Raise whatever `problem` would for this row, at far less cost. Returns its prompt and its answer."""
        if self._input and text_of(self._input.of(row)):
            raise UserError(
                "the prompt is split into instruction and input",
                "join them, or pass --prompt-column",
                code="prompt_split",
            )
        for name in self._decoded:
            object_in(row.get(name))
        if self.answer and self._answer_is_object:
            object_in(self.answer.of(row))
        if self._tools or self._variables:
            self._has_tools |= "tools" in self._template_variables(row, note)
        return self._prompt_and_answer(row, note)

    def check_images(self, row: Row, prompt: str | Messages) -> str:
        """Refuse an image that is broken or has no place in the prompt. Returns the references of its columns'."""
        if self._images is False:
            return ""
        own, in_chat = self._column_images(row, prompt), Problem(prompt).image_urls
        if own or not all(in_chat) or (self._images and self.image_columns and not in_chat):
            with_images_placed(Problem(prompt).messages, [each.reference for each in own])
        shown = [*own, *map(Image.parse, filter(None, in_chat))]
        if len(shown) > IMAGES_A_SAMPLE:
            raise UserError(f"it has over {IMAGES_A_SAMPLE} images", "leave some out", code="over_limit")
        for image in shown:
            if image.reference not in self._whole_images:
                require_whole(image.content)
                self._whole_images.add(image.reference)
        return "".join(each.reference for each in own)

    def problem(self, row: Row) -> Problem:
        prompt, answer = self._prompt_and_answer(row, _ignore)
        as_given = {}
        if isinstance(prompt, str) and self.prompt and isinstance(cell := self.prompt.of(row), str) and cell != prompt:
            as_given["prompt"] = cell
        if (typed := self._typed_answer(row)) is not None:
            as_given["answer"] = typed
        cells = {name: object_in(cell) if name in self._decoded else cell for name, cell in self.cells(row).items()}
        if self._images and self.image_columns:  # Graders get the images decoded, in place of these.
            cells = {name: cell for name, cell in cells.items() if column_key(name) not in IMAGE_COLUMNS}
            cells |= {"image": None, "images": []}
        # A grader's arguments cannot have the spaces that a file happens to have, and TRL's keep their capitals.
        spelt = {column_key(name): cell for name, cell in cells.items()} | cells
        columns = json_value({name: cell for name, cell in spelt.items() if name not in RESERVED})
        images = [each.url for each in self._column_images(row, prompt)]
        return Problem(prompt, answer, columns, self._template_variables(row, _ignore), as_given, images)

    def cells(self, row: Row) -> Row:
        """The row without the white space around a CSV file's cells."""
        return {name: cell.strip() for name, cell in row.items()} if self.table.delimiter else row

    def _column_images(self, row: Row, prompt: str | Messages) -> list[Image]:
        """Those that the prompt does not hold itself. Some data sets have each image in two places."""
        cells = [cell for each in self.image_columns if (cell := each.of(row))]
        if self._images is None:
            if any(map(may_be_image, cells)):
                raise images_found()
            return []
        by_column = dict.fromkeys(tuple(images_of(cell, self.table.folder)) for cell in cells)
        found = [image for images in by_column for image in images]
        in_chat = Problem(prompt).image_urls
        return [] if in_chat and in_chat == [each.url for each in found] else found

    def _read_part(self, part: dict[str, Any]) -> dict[str, Any]:
        """An image of a chat's own, as a data: URL."""
        if self._images is None:
            raise images_found()
        return image_part(image_at(source, self.table.folder).url) if (source := source_of(part)) else part

    def _prompt_and_answer(self, row: Row, note: Note) -> tuple[str | Messages, str]:
        cell = self.prompt.of(row) if self.prompt else self._countdown(row)
        answer = text_of(self.answer.of(row)) if self.answer else ""
        if isinstance(cell, str) and chats.looks_like_chat(cell):
            if (chat := chats.chat_in(cell)) is None:
                note("its prompt begins as a chat does, but is none, so it is taken as text; it may have been cut off")
            cell = chat or cell
        if not isinstance(cell, list | dict):
            if not (text := text_of(cell)):
                raise _empty(self.prompt)
            return text, answer
        messages = chats.read_chat(cell, keeps_images=self._images is not False)
        if self._images is not False:
            messages = with_image_parts(messages, self._read_part)
        if messages[-1].get("content") == "" and messages[-1]["role"] == "user":
            note("its chat's question is empty")
        if self._system and (system := text_of(self._system.of(row))):
            if messages[0]["role"] in ("system", "developer"):
                note("its chat has a system message, which stands in place of the column 'system'")
            else:
                messages.insert(0, {"role": "system", "content": system})
        if messages[-1]["role"] != "assistant" or self._continues:
            return messages, answer
        closing = messages.pop()  # It would give the answer away.
        if self.answer:
            note(
                "its chat closes with an assistant message, which is left out of the prompt; "
                "for the model to go on from it, pass --prompt-format continue"
            )
            return messages, answer
        if closing.get("tool_calls"):
            note("its chat closes with a tool call, which is left out of the prompt, and is no part of the answer")
        return messages, chats.content_text(closing)

    def _countdown(self, row: Row) -> str:
        assert self._numbers and self._target
        numbers, target = object_in(self._numbers.of(row)), text_of(self._target.of(row))
        if not (target and numbers and isinstance(numbers, list)):
            raise _empty(self._numbers if target else self._target, "is empty, or no list" if target else "is empty")
        return COUNTDOWN.format(target=target, numbers=", ".join(map(text_of, numbers)))

    def _typed_answer(self, row: Row) -> Any:
        """Other columns of answers keep their type under their own names."""
        if not self.answer or column_key(self.answer.name) not in ("answer", *GROUND_TRUTHS):
            return None
        cell = self.answer.of(row)
        if not isinstance(cell, str):
            return None if isinstance(typed := json_value(cell), str) else typed
        if self._answer_is_object and (found := object_in(cell)) is not cell:
            return json_value(found)
        return number_in(cell.strip()) if self.table.delimiter and not self.answer.members else None

    def _template_variables(self, row: Row, note: Note) -> dict[str, Any]:
        variables = {}
        if self._variables and text_of(cell := self._variables.of(row)):
            if isinstance(found := object_in(cell), dict):
                check_value(found, limits.CHAT_NESTING)
                variables = {name: each for name, each in json_value(found).items() if each is not None}
            else:
                note("its chat_template_kwargs is no object, so the template does not get it; graders do")
        if self._tools:
            null_filled = self._tools.spellings[0] in self.table.null_filled
            tools = chats.read_tools(self._tools.of(row), null_filled, wraps=self._is_sharegpt)
            if tools is None:
                note("its column 'tools' is no list of schemas, so the model does not see it; graders do")
            elif tools:
                variables["tools"] = tools
        return variables

    def _holds_objects_as_text(self, name: str) -> bool:
        cells = self._cells_of(name)
        try:
            return bool(cells) and all(object_in(cell) is not cell for cell in cells)
        except UserError:  # As text it does no harm.
            return False

    def _cells_of(self, name: str) -> list[str]:
        """The texts that a column has in the first rows."""
        return [cell for row in self._head if isinstance(cell := row.get(name), str) and cell.strip()]

    def _column(self, name: str) -> Column | None:
        """One that any row has, however far down."""
        spellings = tuple(each for each in self.table.names if column_key(each) == name)
        return Column(name, spellings) if spellings else None

    def _find(self, given: str | None, usual: tuple[str, ...], flag: str) -> Column | None:
        columns = (Column.find(self.table, self._head, name) for name in ([given] if given else usual))
        found = next(filter(None, columns), None)
        if given and not found:
            raise UserError(
                f"there is no column '{given}', only {self._names()}", f"check {flag}", code="column_missing"
            )
        return found

    def _names(self) -> str:
        return ", ".join(repr(name[:30]) for name in self.table.names[:50])


def _ignore(warning: str) -> None:
    """A row's warnings were given when it was checked."""


def _empty(column: Column | None, fault: str = "is empty") -> UserError:
    assert column
    return UserError(f"its {column.name} {fault}", "fill it in, or remove the row", code="cell_empty")
