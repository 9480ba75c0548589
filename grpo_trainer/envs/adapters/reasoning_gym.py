"""--env reasoning-gym:NAME: problems that are generated as they are needed."""

import logging
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from random import Random

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.data.tables import LazyList
from grpo_trainer.envs.adapters.adapter import is_held_out
from grpo_trainer.envs.base import Environment
from grpo_trainer.errors import UserError, listed
from grpo_trainer.grading.reasoning_gym import Entry, columns_of, open_dataset
from grpo_trainer.grading.specs import REASONING_GYM
from grpo_trainer.net.waiting import Waiting
from grpo_trainer.wire.problems import Problem

log = logging.getLogger(__name__)

SIZE = 1_000_000
SMALLER_SIZES = {"acre": 10_000, "word_ladder": 20_000}
"""The first makes all its entries at once, and the second allows no more."""
HELD_OUT = 200
HELD_OUT_ONE_IN = 5
MOST_REDRAWS = 200
MOST_FAILURES_IN_A_ROW = 20
EVALUATING = {
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
    *("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"),
}
"""The tasks whose graders give the answer to `eval`, or to sympy's parser, which calls it."""


class ReasoningGym(Environment):
    """One of reasoning-gym's tasks. Its seeds overlap, so it is a question's own hash that holds the question out."""

    def __init__(self, name: str, options: TaskOptions) -> None:
        given = options.environment_arguments()
        parts = given.get("datasets") if name == "composite" else None
        names = (
            [str(each.get("name")) for each in parts if isinstance(each, dict)] if isinstance(parts, list) else [name]
        )
        size = min((SMALLER_SIZES.get(each, SIZE) for each in names), default=SIZE)
        self._name, self._dataset = name, open_dataset(name, {"seed": 0, "size": size} | given)
        self._held_out_count = HELD_OUT if options.eval_limit is None else options.eval_limit
        self._failures = self._failures_in_a_row = 0
        self.graders = (REASONING_GYM + name,)
        from reasoning_gym.utils import SYSTEM_PROMPTS

        self._system_prompt = SYSTEM_PROMPTS["default"].strip()
        if evaluating := sorted(EVALUATING.intersection(names)):
            log.warning(
                "reasoning-gym's grader of %s runs the model's answer as Python, with your rights; use a container",
                listed(evaluating),
            )

    def train_problems(self) -> Sequence[Problem]:
        return LazyList(self._train_problem, range(len(self._dataset)))

    def eval_problems(self) -> list[Problem]:
        """The first distinct questions that are held out. A task with few questions has fewer than were asked for."""
        found: dict[str, Problem] = {}
        waiting = Waiting(quiet_seconds=10)
        for index in range(min(len(self._dataset), 4 * HELD_OUT_ONE_IN * self._held_out_count)):
            if len(found) == self._held_out_count:
                break
            if (entry := self._entry(index)) and is_held_out(entry["question"], HELD_OUT_ONE_IN):
                found.setdefault(entry["question"], self._problem(entry))
            waiting.say(f"reasoning-gym to make {self._held_out_count} held-out problems; see --eval-limit", news=True)
        return list(found.values())

    def _train_problem(self, index: int) -> Problem:
        redraws = Random(index)
        for _ in range(MOST_REDRAWS):
            if (entry := self._entry(index)) and not is_held_out(entry["question"], HELD_OUT_ONE_IN):
                return self._problem(entry)
            index = redraws.randrange(len(self._dataset))
        raise UserError(
            f"reasoning-gym's {self._name} has so few questions that all are held out",
            "widen its settings in --env-args",
            code="no_problems",
        )

    def _entry(self, index: int) -> Entry | None:
        """None where the generator gives up, as some do now and then. To end the run would end every resume there."""
        try:
            with redirect_stdout(sys.stderr):  # Some tasks print, and grpo-eval's output may be JSON.
                entry = self._dataset[index]
        except Exception as error:  # Each gives up in a way of its own.
            self._note_failure(f"{type(error).__name__}: {error}")
            return None
        self._failures_in_a_row = 0
        return entry

    def _note_failure(self, cause: str) -> None:
        self._failures += 1
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
            raise UserError(
                f"reasoning-gym's {self._name} cannot make its problems ({cause})",
                "change its settings in --env-args",
                code="env_args_invalid",
            ) from None
        if math.log10(self._failures).is_integer():  # Ever more seldom.
            log.warning("passed over %d problem(s) that %s could not make (%s)", self._failures, self._name, cause)

    def _problem(self, entry: Entry) -> Problem:
        chat = [{"role": "system", "content": self._system_prompt}, {"role": "user", "content": str(entry["question"])}]
        return Problem(chat, "" if entry["answer"] is None else str(entry["answer"]), columns_of(entry))
