"""What is graded, and the grades."""

from typing import Any

from msgspec import Struct

Item = dict[str, Any]
"""`prompt`, `completion` and `answer`, and the row's other columns."""


class Failure(Struct):
    """Why an item has no reward."""

    cause: str
    traceback: str = ""


Grade = float | Failure


class ScoreRequest(Struct):
    items: list[Item]


class ScoreReply(Struct, omit_defaults=True):
    rewards: list[float | None]
    errors: dict[int, Failure] = {}
    """For each null reward, by its place."""
