"""The order in which an environment takes its problems: shuffled anew for each epoch, and fixed by a seed."""

import random
from functools import lru_cache

from grpo_trainer.envs.base import Problem
from grpo_trainer.wire.draws import DataPosition


class Order:
    def __init__(self, problems: list[Problem], seed: int | None) -> None:
        self._problems = problems
        self.seed = random.getrandbits(48) if seed is None else seed
        self.start_at(None)

    def start_at(self, position: DataPosition | None) -> None:
        position = position or DataPosition("", self.seed)
        self.seed, self._remaining = position.seed, position.remaining()

    def draw(self) -> tuple[int, Problem, int]:
        """Its index, the problem, and a seed to sample it with."""
        index = next(self._remaining)
        return index, self.problem(index), random.Random(f"{self.seed} sample {index}").getrandbits(48)

    def problem(self, index: int) -> Problem:
        epoch, place = divmod(index, len(self._problems))
        return self._problems[_shuffled(self.seed, epoch, len(self._problems))[place]]


@lru_cache(2)
def _shuffled(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(count), count)
