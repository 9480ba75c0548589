"""What is graded, and the grades."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from grpo_trainer.wire.limits import ITEMS_A_REQUEST

Item = dict[str, Any]
"""`prompt`, `completion` and `answer`, and the row's other columns."""


class Failure(Struct):
    """Why an item has no reward."""

    cause: str
    traceback: str = ""


Grade = float | Failure


class ScoreRequest(Struct):
    items: Annotated[list[Item], Meta(max_length=ITEMS_A_REQUEST)]


class ScoreReply(Struct, omit_defaults=True):
    rewards: list[float | None]
    errors: dict[int, Failure] = {}
    """For each null reward, by its place."""
