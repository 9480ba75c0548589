"""Sums of two small numbers: a task that a 135M model learns in minutes on a CPU."""

import random

from grpo_trainer.envs.base import Environment
from grpo_trainer.wire.problems import Problem

LARGEST_TERM = 20
HELD_OUT = 100


class Arithmetic(Environment):
    """Sums of two small numbers."""

    graders = ("last_number",)

    def __init__(self) -> None:
        terms = range(1, LARGEST_TERM + 1)
        self._problems = [Problem(f"What is {a} + {b}?", str(a + b)) for a in terms for b in terms]
        random.Random(0).shuffle(self._problems)  # The same split in every run, so that accuracies compare.

    def train_problems(self) -> list[Problem]:
        return self._problems[HELD_OUT:]

    def eval_problems(self) -> list[Problem]:
        return self._problems[:HELD_OUT]
