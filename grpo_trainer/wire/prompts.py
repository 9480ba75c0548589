"""The messages of grpo-data."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from grpo_trainer.wire.draws import DataPosition


class Posed(Struct):
    prompt: str | list[dict[str, str]]
    answer: Any = ""
    columns: dict[str, Any] = {}


class Catalogue(Struct):
    name: str
    env: str
    count: Annotated[int, Meta(ge=1)]
    """Of the problems to train on."""
    seed: int
    example: Posed
    held_out: list[Posed]
    graders: dict[str, float]
    """The built-in ones that suit the data, with their weights."""


class Start(Struct):
    """Of all that name one attempt, only the first moves the order."""

    attempt: Annotated[str, Meta(max_length=200)]
    position: DataPosition | None = None


class DrawRequest(Struct):
    request_id: Annotated[str, Meta(max_length=200)]
    """A retry gives the same, and gets the same problem."""
    attempt: str | None = None
    """Where given, the order must be at this trainer's place."""


class Drawn(Struct):
    seed: int
    index: int
    problem: Posed
