"""Where a run is in its data. An environment draws problems 0, 1, 2... from an endless order that its seed fixes."""

from collections.abc import Iterator
from itertools import chain, count
from typing import Annotated

from msgspec import Meta, Struct

MAX_SKIPPED = 10_000
MAX_ORDERS = 256


class Draws(Struct):
    """The problems that one group used up."""

    seed: int
    indices: Annotated[list[Annotated[int, Meta(ge=0, lt=2**53)]], Meta(min_length=1, max_length=MAX_SKIPPED)]
    too_long: int = 0
    """How many of them were passed over for that. The others but the last were tied."""


class DataPosition(Struct):
    env_name: str
    seed: int
    next_index: int = 0
    skipped: list[int] = []
    """Those before `next_index` that have not been trained on: slow, queued or dropped."""

    def mark_trained(self, index: int) -> None:
        if index >= self.next_index:
            self.skipped += range(self.next_index, index)[-MAX_SKIPPED:]
            del self.skipped[:-MAX_SKIPPED]
            self.next_index = index + 1
        elif index in self.skipped:
            self.skipped.remove(index)

    def remaining(self) -> Iterator[int]:
        return chain(self.skipped, count(self.next_index))


def record_draws(positions: list[DataPosition], env_name: str, draws: Draws) -> None:
    position = next((each for each in positions if (each.env_name, each.seed) == (env_name, draws.seed)), None)
    if position is None:
        positions.append(position := DataPosition(env_name, draws.seed))
        del positions[:-MAX_ORDERS]
    for index in draws.indices:
        position.mark_trained(index)
