"""The order of an epoch's problems. Stored runs hold places in it, so it must never change."""

import random
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

Item = TypeVar("Item")


def problem_at(problems: Sequence[Item], seed: int, index: int) -> Item:
    """The problem at this place in the order of a seed. Indices go on counting through the epochs."""
    return problems[row_at(len(problems), seed, index)]


def row_at(count: int, seed: int, index: int) -> int:
    """Which of `count` problems that is."""
    epoch, place = divmod(index, count)
    return _shuffled(seed, epoch, count)[place]


@lru_cache(2)
def _shuffled(seed: int, epoch: int, count: int) -> Sequence[int]:
    return array("q", random.Random(f"{seed} epoch {epoch}").sample(range(count), count))
