"""The order in which an environment takes its problems: shuffled anew for each epoch, and fixed by a seed."""

import random
import uuid
from functools import lru_cache
from typing import Protocol

from grpo_trainer.envs.base import Problem
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.wire.draws import DataPosition
from grpo_trainer.wire.prompts import Drawn, DrawRequest, Start


class Order(Protocol):
    seed: int

    async def start_at(self, attempt: str, position: DataPosition | None) -> None:
        """For a new trainer."""

    async def draw(self) -> tuple[int, Problem]:
        """The next problem, and its index."""


class OwnOrder:
    def __init__(self, problems: list[Problem], seed: int | None) -> None:
        self._problems = problems
        self.seed = random.getrandbits(48) if seed is None else seed
        self._remaining = DataPosition("", self.seed).remaining()

    async def start_at(self, attempt: str, position: DataPosition | None) -> None:
        position = position or DataPosition("", self.seed)
        self.seed, self._remaining = position.seed, position.remaining()

    async def draw(self) -> tuple[int, Problem]:
        index = next(self._remaining)
        return index, problem_at(self._problems, self.seed, index)


class SharedOrder:
    """grpo-data's."""

    def __init__(self, service: AsyncClient, seed: int) -> None:
        self._service = service
        self._attempt: str | None = None
        self.seed = seed

    async def start_at(self, attempt: str, position: DataPosition | None) -> None:
        self.seed = await self._service.call("POST", "/start", Start(attempt, position), int)
        self._attempt = attempt

    async def draw(self) -> tuple[int, Problem]:
        drawn: Drawn = await self._service.call("POST", "/draw", DrawRequest(uuid.uuid4().hex, self._attempt), Drawn)
        self.seed = drawn.seed
        return drawn.index, Problem(drawn.problem.prompt, drawn.problem.answer, drawn.problem.columns)


def problem_at(problems: list[Problem], seed: int, index: int) -> Problem:
    epoch, place = divmod(index, len(problems))
    return problems[_shuffled(seed, epoch, len(problems))[place]]


@lru_cache(2)
def _shuffled(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(count), count)
