"""The problems of a user's own data, and GSM8K."""

import re

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.data.sources import Placed, load_problems
from grpo_trainer.envs.base import Environment
from grpo_trainer.errors import UserError
from grpo_trainer.grading.answers import marked_answer
from grpo_trainer.grading.graders import NUMERIC, gold_number
from grpo_trainer.wire.problems import Problem

GSM8K_ON_THE_HUB = "openai/gsm8k:main"
GSM8K_INSTRUCTION = 'Reason step by step, then give the final number on a line of its own, as "#### N".'


class Dataset(Environment):
    """The problems of --data."""

    def __init__(self, options: TaskOptions) -> None:
        if options.dataset.data is None:
            raise UserError("--env dataset needs --data", "give it a file, a folder or a hub name", code="flag_missing")
        self._train, self._held_out = load_problems(options.dataset.data, options.dataset)
        placed = self._train + self._held_out
        self.graders = self.graders or options.graders.reward or (_usual_grader(placed),)
        require_answers([(row.place, problem) for row, problem in placed], {*self.graders, *options.graders.reward})

    def train_problems(self) -> list[Problem]:
        return [self._posed(problem) for _, problem in self._train]

    def eval_problems(self) -> list[Problem]:
        return [self._posed(problem) for _, problem in self._held_out]

    def _posed(self, problem: Problem) -> Problem:
        return problem


class Gsm8k(Dataset):
    """GSM8K, from the hub or from --data."""

    graders = ("gsm8k",)
    watched = ("last_number",)
    """Reported beside the reward, since much early gain is only format."""

    def __init__(self, options: TaskOptions) -> None:
        super().__init__(options.with_flags(data=options.dataset.data or GSM8K_ON_THE_HUB))

    def _posed(self, problem: Problem) -> Problem:
        """A chat, as verl prepares it, has an instruction of its own."""
        prompt = f"{problem.prompt}\n{GSM8K_INSTRUCTION}" if isinstance(problem.prompt, str) else problem.prompt
        return Problem(prompt, str(gold_number(problem.answer)), {"solution": problem.answer} | problem.columns)


def require_answers(placed: list[tuple[str, Problem]], graders: set[str]) -> None:
    """Refuse a problem whose reference answer its grader could not use."""
    for place, problem in placed if graders & {*NUMERIC, "math", "exact"} else ():
        if not problem.answer:
            raise UserError(
                f"{place}: no column is a usual answer",
                "name it with --answer-column, or give --reward a function",
                code="column_missing",
            )
        if graders & set(NUMERIC) and gold_number(problem.answer) is None:
            raise UserError(
                f"{place}: the answer {problem.answer!r:.60} is no number",
                "write it as 1234.5, or choose another --reward",
                code="answer_not_number",
            )


def _usual_grader(placed: Placed) -> str:
    others = [(row, each.answer) for row, each in placed if not _is_plain_number(each.answer)]
    if not others:
        return "last_number"
    if len(others) < len(placed) / 10 or others[0][1].startswith("["):
        row, answer = others[0]
        raise UserError(
            f"{row.place}: no grader is the obvious one for the answer {answer!r:.60}",
            "choose a --reward",
            code="no_grader",
        )
    return "math" if all(marked_answer(each.answer) for _, each in placed) else "exact"


def _is_plain_number(answer: str) -> bool:
    """007 is a code, and "3 May" a date."""
    return gold_number(answer) is not None and not re.search(r"^0\d|[^\W\d]", marked_answer(answer) or answer)
