"""What is graded, and the grades."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from grpo_trainer.wire.limits import ITEMS_A_REQUEST
from grpo_trainer.wire.problems import Messages, Problem

Item = dict[str, Any]
"""`prompt`, `completion` and `answer`, and the row's other columns."""


class Failure(Struct):
    """Why an item has no reward, or an episode was broken off."""

    cause: str
    """Up to its first colon it names the kind of fault, and after that the particulars."""
    traceback: str = ""


Grade = float | Failure | None
"""None means that the grader does not apply."""


class ScoreRequest(Struct, omit_defaults=True):
    """The completions of one problem, as a rule."""

    items: Annotated[list[Item], Meta(max_length=ITEMS_A_REQUEST)]
    typed_answer: Any = None
    """The items' reference answer as the file has it, if that is no text."""
    step: int = 0
    """How many steps the trainer has finished."""
    max_steps: int = 0
    transcripts: list[Messages] = []
    """For each item, its episode's whole chat. Without them, that is the prompt and the completion."""
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    """The most that a completion could have had."""
    images: list[str] = []
    """The problem's, as data: URLs. Prompts and transcripts have only references."""

    def transcript(self, at: int) -> Messages:
        """The whole chat of the item at this place."""
        if at < len(self.transcripts):
            return self.transcripts[at]
        item = self.items[at]
        prompt = item["prompt"] if isinstance(item["prompt"], list) else Problem(item["prompt"]).messages
        return [*prompt, {"role": "assistant", "content": item["completion"]}]

    def only(self, places: list[int]) -> "ScoreRequest":
        """A request for some of the items."""
        transcripts = [self.transcript(at) for at in places] if self.transcripts else []
        return msgspec.structs.replace(self, items=[self.items[at] for at in places], transcripts=transcripts)


class Graded(Struct):
    """One grader's result for a request."""

    grades: list[Grade]
    logged: dict[int, dict[str, Any]] = {}
    """What it said of each item, by the item's place."""
    metrics: dict[str, list[float]] = {}

    def take(self, places: list[int], part: "Graded") -> None:
        """Enter the result for the items at these places."""
        for at, grade in zip(places, part.grades, strict=True):
            self.grades[at] = grade
        self.add_notes(part, places)

    def add_notes(self, other: "Graded", places: list[int] | range) -> None:
        """Add what another result has logged, whose items stand at these places."""
        for at, columns in other.logged.items():
            self.logged.setdefault(places[at], {}).update(columns)
        for name, values in other.metrics.items():
            self.metrics.setdefault(name, []).extend(values)


class ScoreReply(Struct, omit_defaults=True):
    rewards: list[float | None]
    errors: dict[int, Failure] = {}
    """For each null reward, by its place."""
    unscored: list[int] = []
    """The places of the items that no grader applies to. Their reward is 0."""
    logged: dict[int, dict[str, Any]] = {}
    metrics: dict[str, list[float]] = {}
