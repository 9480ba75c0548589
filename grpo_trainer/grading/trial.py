"""The trial at the start: each grader gets a few reference answers, and wrong ones, written in the usual ways.

That shows whether the grader works, how it wants to be called, and whether it tells right from wrong.
"""

import asyncio
import codecs
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from grpo_trainer.config.tasks import SamplingOptions
from grpo_trainer.errors import GraderBroken, UserError
from grpo_trainer.grading.answers import marked_answer
from grpo_trainer.grading.calling import Convention, Signature
from grpo_trainer.grading.graders import COMPARING
from grpo_trainer.grading.pool import LocalGrader
from grpo_trainer.grading.rubric import Part, Rubric
from grpo_trainer.grading.specs import MODEL
from grpo_trainer.wire.grading import Failure, Grade, Item, ScoreRequest
from grpo_trainer.wire.images import by_reference
from grpo_trainer.wire.problems import Problem

log = logging.getLogger(__name__)

PROBLEMS_LOOKED_AT = 200
PROBLEMS_TRIED = 2
"""Of each kind of answer. A user's grader may be slow, or paid for."""
PROBLEMS_TRIED_IF_BUILT_IN = 20
WRITINGS = (
    "{}",
    "\\boxed{{{0}}}\n#### {0}",
    "<think>\nIt is plain.\n</think>\n<answer>{}</answer>",
    "<think>\nIt is plain.\n</think>\nAnswer: $\\boxed{{{}}}$",
    "Answer: {}",
    "The answer is {}",
)
_UNDECIDED = {
    "typed_numbers": "the grader %s gets a numeric answer as text, such as '%.40s', since a trial could not tell which "
    "it wants; for a number, annotate the argument, as in answer: list[int], and for text without this warning, as "
    "list[str]",
    "typed_objects": "the grader %s gets an answer such as %.40s as a list or an object, since a trial could not tell "
    "which it wants; for text, annotate the argument as answer: list[str], and else as list[list[str]] or list[dict]",
}


@dataclass(frozen=True)
class Outcome:
    """What a grader gave one problem's completions."""

    problem: Problem
    right: list[Grade]
    wrong: list[Grade]
    """For the same writings, around another answer."""

    @property
    def best(self) -> float | None:
        return max((each for each in self.right if isinstance(each, float)), default=None)

    @property
    def lead(self) -> float:
        """By how much, at most, the reference answer beats the wrong one."""
        pairs = zip(self.right, self.wrong, strict=False)
        return max((a - b for a, b in pairs if isinstance(a, float) and isinstance(b, float)), default=0.0)


def request_for(
    problem: Problem, completions: list[tuple[str, list[int]]], max_new_tokens: int = SamplingOptions.max_new_tokens
) -> ScoreRequest:
    """What the graders are given for a problem's completions, each a text and its ids."""
    prompt = problem.prompt if isinstance(problem.prompt, str) else by_reference(problem.messages)
    known: Item = problem.columns | {"prompt": prompt, "answer": problem.answer}
    items = [known | {"completion": text, "completion_ids": ids} for text, ids in completions]
    return ScoreRequest(items, problem.as_given.get("answer"), max_new_tokens=max_new_tokens, images=problem.image_urls)


async def try_graders(rubric: Rubric, problems: Iterable[Problem]) -> None:
    """Settle how each grader is called. Refuse one that always fails, and warn of one that would mislead."""
    looked_at = list(islice(problems, PROBLEMS_LOOKED_AT))
    for place, (name, part) in enumerate(rubric.parts.items()):
        if not isinstance(part.grader, LocalGrader) or part.spec.startswith(MODEL):
            request = request_for(looked_at[0], [(text, [0]) for text in _completions(looked_at[0])[0][:2]])
            outcomes = [Outcome(looked_at[0], (await part.grader.grade(request)).grades, [])]
        else:
            outcomes = await _settle(name, part.grader, _chosen(looked_at, part))
            if (place == 0 or part.spec in COMPARING) and not _all_failed(outcomes):
                _warn_if_misleading(name, part.grader.signature, outcomes, decides_accuracy=place == 0)
        if _all_failed(outcomes):
            raise _broken(name, outcomes[0])


async def settle_conventions(rubric: Rubric, problem: Problem) -> None:
    """For a service, which knows only the problem that it is asked about."""
    for name, part in rubric.parts.items():
        if isinstance(part.grader, LocalGrader) and not part.spec.startswith(MODEL):
            signature = part.grader.signature
            if signature.shapes != [Convention()]:
                await _settle(name, part.grader, [problem])


def _chosen(problems: list[Problem], part: Part) -> list[Problem]:
    """The first few of each kind of answer."""
    by_kind: dict[str, list[Problem]] = {}
    for problem in problems:
        by_kind.setdefault(_kind_of(problem), []).append(problem)
    count = PROBLEMS_TRIED_IF_BUILT_IN if part.spec in COMPARING else PROBLEMS_TRIED
    return [problem for kind in by_kind.values() for problem in kind[:count]]


def _kind_of(problem: Problem) -> str:
    """For an answer with a type of its own, the field of `Convention` that says whether it keeps that."""
    if (typed := problem.as_given.get("answer")) is None:
        return "text" if problem.answer else "none"
    return "typed_objects" if isinstance(typed, list | dict) else "typed_numbers"


async def _settle(name: str, grader: LocalGrader, problems: list[Problem]) -> list[Outcome]:
    """Take the first shape of call that works at all. If none does, return what the likeliest gave."""
    tried, settled = [], grader.convention
    for shape in grader.signature.shapes:
        if shape.batched == settled.batched:  # An earlier trial may have settled another kind of answer.
            shape = msgspec.structs.replace(settled, as_chat=shape.as_chat)
        convention, outcomes = await _with_best_types(name, grader, shape, problems)
        tried.append(outcomes)
        if not _all_failed(outcomes):
            grader.convention = convention
            return outcomes
    return tried[0]


async def _with_best_types(
    name: str, grader: LocalGrader, shape: Convention, problems: list[Problem]
) -> tuple[Convention, list[Outcome]]:
    """For each kind of typed answer, take the other form of it only if the grader does better with that."""
    signature, outcomes = grader.signature, []
    gets_answer = signature.takes_any or not {"answer", "ground_truth"}.isdisjoint(signature.parameters)
    # A function of one completion gets text, unless it is verl's. An annotation that asks for a number stands.
    open_kinds = ["typed_objects", *["typed_numbers"] * (not signature.shapes[-1].typed_numbers)]
    may_choose = gets_answer and (shape.batched or "solution_str" in signature.parameters)
    for kind in dict.fromkeys(map(_kind_of, problems)):
        same_kind = [each for each in problems if _kind_of(each) == kind]
        found = await _outcomes(grader, shape, same_kind)
        if may_choose and kind in open_kinds:
            other = msgspec.structs.replace(shape, **{kind: not getattr(shape, kind)})
            otherwise, example = await _outcomes(grader, other, same_kind), same_kind[0].answer
            is_tie = _merit(otherwise) == _merit(found) and not _all_failed(found)
            if _merit(otherwise) > _merit(found):
                shape, found = other, otherwise
                form = "with its own type" if getattr(shape, kind) else "as text"
                log.info("the grader %s gets an answer such as %.40s %s", name, example, form)
            elif is_tie and signature.names_answer and (kind == "typed_numbers" or not _merit(found)[1]):
                log.warning(_UNDECIDED[kind], name, example)
        outcomes += found
    return shape, outcomes


async def _outcomes(grader: LocalGrader, convention: Convention, problems: list[Problem]) -> list[Outcome]:
    async def outcome(problem: Problem) -> Outcome:
        right, wrong = _completions(problem)
        graded = await grader.attempt(request_for(problem, [(text, [0]) for text in right + wrong]), convention)
        return Outcome(problem, graded.grades[: len(right)], graded.grades[len(right) :])

    return await asyncio.gather(*map(outcome, problems))


def _completions(problem: Problem) -> tuple[list[str], list[str]]:
    """Right ones and wrong ones, in pairs of equal length."""
    if not (whole := str(problem.answer)):
        return ["I do not know.", WRITINGS[1].format(1)], []
    typed: Any = problem.as_given.get("answer")
    short = str(typed[0]) if isinstance(typed, list) and typed else marked_answer(whole) or whole
    right = [writing.format(short) for writing in WRITINGS] + [whole] * (whole != short)
    return right, [writing.format(_other_than(short)) for writing in WRITINGS]


def _other_than(answer: str) -> str:
    if re.search(r"\d", answer):
        return re.sub(r"\d", lambda digit: str(int(digit[0]) % 9 + 1), answer)
    return other if (other := codecs.encode(answer, "rot13")) != answer else "x" * len(answer)


def _merit(outcomes: list[Outcome]) -> tuple[int, float, float]:
    working = sum(not isinstance(grade, Failure) for each in outcomes for grade in each.right)
    return working, sum(each.lead for each in outcomes), sum(each.best or 0.0 for each in outcomes)


def _all_failed(outcomes: list[Outcome]) -> bool:
    return all(isinstance(grade, Failure) for each in outcomes for grade in each.right)


def _warn_if_misleading(name: str, signature: Signature, outcomes: list[Outcome], decides_accuracy: bool) -> None:
    if "transcript" in signature.parameters:  # It may want tool calls, which the trial's completions lack.
        return
    answered = [each for each in outcomes if each.wrong and each.right[0] is not None and _is_sayable(each.problem)]
    is_blind = all(each.right[: len(each.wrong)] == each.wrong for each in answered)
    pays_for_form = any((each.best or 0) > 0 or len(set(map(str, each.wrong))) > 1 for each in answered)
    # One that reads the answer may be blind only because it wants that written in a way that we have not tried.
    reads_row = any({"answer", "ground_truth", *each.problem.columns} & {*signature.parameters} for each in answered)
    pays_for_form &= not reads_row or all((each.best or 0) >= 1 for each in answered)
    if decides_accuracy and is_blind and (pays_for_form or "format" in name.lower()):
        log.warning(
            "accuracy counts the answers that the first grader, %s, gives 1 or more, but that looks like a format "
            "reward, blind to right and wrong; put the grader of correctness first in --reward",
            name,
        )
    elif short := [each for each in answered if (each.best or 0) < 1]:
        log.warning(
            "the grader %s does not give full marks, 1 or more, to %d of %d reference answers, bare, boxed or in "
            "<answer> tags; for %.60r it gave %s at best. Unless it wants another layout, check it with --dry-run",
            *(name, len(short), len(answered), short[0].problem.answer),
            "no score" if short[0].best is None else f"{short[0].best:g}",
        )


def _is_sayable(problem: Problem) -> bool:
    """False where the reference only describes a right completion, as Countdown's target or an object of tests does."""
    return not (isinstance(problem.as_given.get("answer"), dict) or {"nums", "target"} <= problem.columns.keys())


def _broken(name: str, outcome: Outcome) -> Exception:
    failure = outcome.right[0]
    assert isinstance(failure, Failure)
    tried = _completions(outcome.problem)[0][0]
    message = f"The grader {name} failed its self-test, on answers such as {tried[:40]!r}: {failure.cause}"
    if failure.traceback:
        return GraderBroken(failure.traceback + message)
    return UserError(f"{message}.", code="grader_broken")
