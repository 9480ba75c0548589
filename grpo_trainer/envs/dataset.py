"""The problems of a user's own data, and GSM8K."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.data.problems import Split
from grpo_trainer.data.released import released_problems
from grpo_trainer.data.sources import load_splits
from grpo_trainer.data.tables import LazyList
from grpo_trainer.envs.base import Environment
from grpo_trainer.errors import UserError
from grpo_trainer.grading.graders import COMPARING, gold_number
from grpo_trainer.grading.references import References, require_answers, respelt_answers, usual_grader
from grpo_trainer.wire.problems import Problem

log = logging.getLogger(__name__)

GSM8K_ON_THE_HUB = "openai/gsm8k:main"
GSM8K_INSTRUCTION = 'Reason step by step, then give the final number on a line of its own, as "#### N".'


class Dataset(Environment):
    """The problems of --data."""

    def __init__(self, options: TaskOptions, graded: bool = True) -> None:
        """Unless `graded`, data that no built-in grader suits is left without one."""
        if options.dataset.data is None:
            raise UserError("--env dataset needs --data", "give it a file, a folder or a hub name", code="flag_missing")
        continues = options.prompts.prompt_format == "continue"
        self._train, self._held_out = load_splits(
            options.dataset.data, options.dataset, continues, images=options.images
        )
        references = _references(self._train, self._held_out)
        self.graders = self.graders or options.graders.reward
        if not self.graders:
            try:
                self.graders = (self._usual_grader(references),)
            except UserError:
                if graded:
                    raise
        graders = {*self.graders, *options.graders.reward}
        if graders & set(COMPARING):
            self._require_answer_column()
        require_answers(references, graders)
        self._respelt = respelt_answers(references, graders)

    def train_problems(self) -> Sequence[Problem]:
        return LazyList(partial(self._problem, self._train), self._train.rows)

    def eval_problems(self) -> Sequence[Problem]:
        return LazyList(partial(self._problem, self._held_out), self._held_out.rows)

    def place(self, index: int, is_held_out: bool) -> str:
        """Where one of the problems stands in its file."""
        split = self._held_out if is_held_out else self._train
        return split.layout.table.place(int(split.rows[index]))

    def column_uses(self) -> dict[str, str]:
        return self._train.layout.uses()

    def fingerprint(self) -> str:
        """Tells the problems to train on from any others."""
        return f"{type(self).__name__} {self._train.fingerprint()}"

    def released_problems(self) -> Iterator[Problem]:
        """The problems to train on, as release 0.1.0 posed them."""
        return map(self._posed, released_problems(self._train.layout, self._train.chosen))

    def _problem(self, split: Split, row: int) -> Problem:
        problem = split.problem(row)
        if problem.answer in self._respelt:
            problem = replace(problem, answer=self._respelt[problem.answer], as_given=_without(problem, "answer"))
        return self._posed(problem)

    def _posed(self, problem: Problem) -> Problem:
        return problem

    def _usual_grader(self, references: References) -> str:
        layout = self._train.layout
        if layout.is_countdown:
            raise UserError(
                f"{layout.table.place(0)}: the task is to reach a target, which no built-in grader can check",
                "give --reward a function; docs/data.md has one for Countdown",
                code="no_grader",
            )
        if layout.answer and layout.answer.name == "target" and "nums" in layout.table.names:
            log.warning(
                "%s: if this is Countdown, a built-in grader pays for merely naming the target; "
                "docs/data.md has a reward for it",
                layout.table.place(0),
            )
        self._require_answer_column()
        if "" in references.counts:
            require_answers(references, {"exact"})
        return usual_grader(references, str(self._train.problem(0).prompt))

    def _require_answer_column(self) -> None:
        for split in (self._train, self._held_out):
            if not (split.layout.answer or any(split.answers)):
                raise no_answer_column(split.layout.table.place(0))


class Gsm8k(Dataset):
    """GSM8K, from the hub or from --data."""

    graders = ("gsm8k",)
    watched = ("last_number",)
    """Reported beside the reward, since much early gain is only format."""

    def __init__(self, options: TaskOptions, graded: bool = True) -> None:
        super().__init__(options.with_flags(data=options.dataset.data or GSM8K_ON_THE_HUB), graded)

    def _posed(self, problem: Problem) -> Problem:
        """A chat, as verl prepares it, has an instruction of its own."""
        return replace(
            problem,
            prompt=f"{problem.prompt}\n{GSM8K_INSTRUCTION}" if isinstance(problem.prompt, str) else problem.prompt,
            answer=str(gold_number(problem.answer)),
            columns={"solution": problem.answer} | problem.columns,
            as_given=_without(problem, "prompt"),
        )


def no_answer_column(place: str) -> UserError:
    return UserError(
        f"{place}: no column is a usual answer",
        "name it with --answer-column, or give --reward a function",
        code="column_missing",
    )


def _references(train: Split, held_out: Split) -> References:
    """The answers of the one table that the splits share, or of both of theirs."""
    first, second, count = train.layout.table, held_out.layout.table, len(train.answers)
    return References(
        train.answers if first is second else train.answers + held_out.answers,
        lambda at: first.place(at) if at < count else second.place(at - count),
        ";" if second.delimiter == ";" else first.delimiter,
    )


def _without(problem: Problem, name: str) -> dict[str, object]:
    return {each: value for each, value in problem.as_given.items() if each != name}
