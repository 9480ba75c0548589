"""Sums of two small numbers: a task that a 135M model learns in minutes on a CPU."""

import random
import re
from decimal import Decimal

from grpo_trainer.envs.base import Environment, Problem

LARGEST_TERM = 20
HELD_OUT = 100

# A dash after a digit, letter or bracket subtracts; a comma belongs to a number only between thousands.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


class Arithmetic(Environment):
    def __init__(self) -> None:
        terms = range(1, LARGEST_TERM + 1)
        self._problems = [Problem(f"What is {a} + {b}?", str(a + b)) for a in terms for b in terms]
        random.Random(0).shuffle(self._problems)  # The same split in every run, so that accuracies compare.

    def train_problems(self) -> list[Problem]:
        return self._problems[HELD_OUT:]

    def eval_problems(self) -> list[Problem]:
        return self._problems[:HELD_OUT]

    def reward(self, problem: Problem, completion: str) -> float:
        return float(last_number(completion) == Decimal(problem.answer))
