"""Checks every row of a table once, keeps what choosing a grader and a held-out split needs, and makes no problem."""

import hashlib
import logging
import re
from collections import defaultdict
from dataclasses import dataclass

import msgspec
import numpy as np

from grpo_trainer.base.logs import NEWS
from grpo_trainer.config.tasks import DataOptions
from grpo_trainer.data.layout import HEAD_ROWS, OTHER_MEDIA_REMEDY, UNSEEN_REMEDIES, Layout
from grpo_trainer.data.released import released_prompt
from grpo_trainer.data.tables import Row, Table, column_key, placed
from grpo_trainer.data.values import text_of
from grpo_trainer.errors import UserError, listed
from grpo_trainer.wire.problems import Problem

log = logging.getLogger(__name__)

_TOTAL = re.compile(
    r"(?:(?:grand |sub-?)?total(?:s|e)?|sum(?:me|a)?|somme|gesamt\w*|totaal|average|mean"
    r"|итого|合计|总计|合計|합계)(?: (?:score|points|marks|rows|all)| ?\([^()]*\))? ?:?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Split:
    """Some of a table's rows."""

    layout: Layout
    answers: list[str]
    """Of every problem of the table. A closing row of totals is none."""
    digests: np.ndarray
    """Of every row's prompt, with its images."""
    chosen: np.ndarray
    """Whether each row is in this split."""

    @property
    def rows(self) -> np.ndarray:
        """The rows of its problems."""
        return np.flatnonzero(self.chosen[: len(self.answers)])

    def problem(self, row: int) -> Problem:
        return self.layout.problem(self.layout.table.row(int(row)))

    def fingerprint(self) -> str:
        """Changes with any of its prompts or answers, or with their order."""
        answers = msgspec.json.encode([self.answers[row] for row in self.rows])
        return hashlib.sha256(self.digests[self.rows].tobytes() + answers).hexdigest()


def check_table(
    table: Table, options: DataOptions, continues: bool, quietly: bool = False, images: bool | None = False
) -> Split:
    """Refuse the first row that cannot be used, and unless `quietly`, warn once of each kind of doubt."""
    head = [table.row(at) for at in range(min(len(table), HEAD_ROWS))]
    try:
        layout = Layout(table, head, options, continues, images)
    except UserError as error:
        raise placed(table.place(0), error) from None
    prompts = f"'{layout.prompt.name}'" if layout.prompt else "'nums' and 'target', as Countdown"
    answers_from = f"answers from '{layout.answer.name}'" if layout.answer else "no column of answers"
    hint = "" if layout.answer else " (see --answer-column)"
    if layout.image_columns:
        prompts += f", images from {' and '.join(repr(each.name) for each in layout.image_columns)}"
    if not quietly:
        log.info("from %s on: prompts from %s, and %s%s", table.place(0), prompts, answers_from, hint, extra=NEWS)

    doubts: dict[str, list[int]] = defaultdict(list)
    answers, digests = _check_columns(layout) or _check_rows(layout, doubts)
    if not quietly:
        warn_of(layout, doubts)
    return Split(layout, answers, np.frombuffer(digests, ">u8").astype("<u8"), np.ones(len(table), bool))


def _check_columns(layout: Layout) -> tuple[list[str], bytearray] | None:
    """What `_check_rows` returns, in a fraction of its time, for a table of plain chats beside their answers."""
    prompt, answer, table = layout.prompt, layout.answer, layout.table
    if (
        not (prompt and answer)
        or prompt.members
        or set(layout.needed_names()) != {prompt.spellings[0], *answer.spellings}
    ):
        return None
    if (chats := table.plain_chats(prompt.spellings[0])) is None:
        return None
    digests = bytearray()
    for chat in chats:
        digests += _digest(chat)
    try:
        return [text_of(answer.of(row)) for row in table.scan(answer.spellings)], digests
    except UserError:  # Row by row, it gets its place.
        return None


def _check_rows(layout: Layout, doubts: dict[str, list[int]]) -> tuple[list[str], bytearray]:
    """The answers, and the prompts' digests. Each warning goes into `doubts`, with its rows."""
    table, answers, digests, at = layout.table, [], bytearray(), 0
    totals_at = len(table) - 1 if _is_totals(layout, table.row(len(table) - 1)) and len(table) > 1 else None

    def note(warning: str) -> None:
        doubts[warning].append(at)

    for at, row in enumerate(table.scan(layout.needed_names())):
        images = ""
        if at == totals_at:
            prompt = None
            note("it is a row of totals, and is left out")
        else:
            try:
                prompt, answer = layout.check(row, note)
                images = layout.check_images(row, prompt)
            except UserError as error:
                raise placed(table.place(at), error) from None
            answers.append(answer)
            if table.delimiter and _is_totals(layout, row):
                note("it looks like a row of totals, and is trained on unless you remove it")
        hashed = (layout.prompt and released_prompt(layout.prompt.of(row))[0]) or prompt
        digests += _digest(repr(hashed) + images)
    return answers, digests


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:8]


def _is_totals(layout: Layout, row: Row) -> bool:
    """A spreadsheet's row with a label such as Total, no other prompt, and otherwise only numbers."""
    if not (layout.table.delimiter and layout.prompt and not layout.prompt.members):
        return False
    if (prompt := text_of(layout.prompt.of(row))) and not _TOTAL.fullmatch(prompt):
        return False
    words = [cell for cell in layout.cells(row).values() if re.search(r"[^\W\d]", cell)]
    has_number = any(re.search(r"\d", cell) for cell in row.values())
    return has_number and len(words) == 1 and bool(_TOTAL.fullmatch(words[0]))


def warn_of(layout: Layout, doubts: dict[str, list[int]]) -> None:
    """Give each warning once, with its first row; and name the columns that may not be used as they were meant."""
    place = layout.table.place
    for warning, rows in doubts.items():
        log.warning("%s%s: %s", place(rows[0]), f" and {len(rows) - 1} more" * (len(rows) > 1), warning)
    for name in layout.unseen_names():
        remedy = UNSEEN_REMEDIES.get(column_key(name), OTHER_MEDIA_REMEDY)
        log.warning("from %s on: the model will not see the column %r; %s", place(0), name, remedy)
    if layout.table.delimiter and layout.left_as_text:
        log.warning(
            "from %s on: graders get the lists or objects in %s as text; for their own types, save the data as JSONL",
            *(place(0), listed([repr(name) for name in layout.left_as_text])),
        )
