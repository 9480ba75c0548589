"""The built-in graders. Each is a reward function like a user's."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from grpo_trainer.grading import answers

NUMERIC = ("gsm8k", "last_number")
COMPARING = (*NUMERIC, "math", "exact")
"""The graders that need a reference answer."""
PENALISED_SHARE = 0.2
"""As in DAPO, where it is 4,096 tokens of 20,480."""


def gold_number(answer: str) -> Decimal | None:
    """A reference answer is a number, or a solution that marks one."""
    marked = answers.marked_number(answer)
    return answers.as_number(answer) if marked is None else marked


def gsm8k(completion: str, answer: Any) -> float:
    return float(answers.marked_number(completion) == _required_number(answer))


def last_number(completion: str, answer: Any) -> float:
    return float(answers.last_number(completion) == _required_number(answer))


def math(completion: str, answer: Any) -> float | None:
    """None, for "does not apply", where the reference has no final answer."""
    from math_verify import LatexExtractionConfig, parse, verify

    def parsed(latex: str) -> list[Any]:
        # Its own timeouts, and its habit of hiding errors, would both pass for wrong answers.
        boxed = f"\\boxed{{{latex.strip().strip('$')}}}"
        return parse(boxed, [LatexExtractionConfig()], parsing_timeout=None, raise_on_error=True)

    if answers.lacks_final_answer(str(answer)):
        return None
    if not (gold := parsed(answers.marked_answer(str(answer)) or str(answer))):
        raise ValueError(f"math-verify cannot read the reference answer {answer!r:.60}")
    if not (given := parsed(answers.marked_answer(completion) or answers.stated_answer(completion) or "")):
        return 0.0
    return float(verify(gold, given, timeout_seconds=None, raise_on_error=True) and not _far_apart(gold[0], given[0]))


def exact(completion: str, answer: Any) -> float:
    return float(str(answer).strip() in (completion.strip(), answers.marked_answer(completion)))


def marked(completion: str) -> float:
    return float(answers.marked_number(completion) is not None or bool(answers.boxed_answer(completion)))


def length(completion: str) -> float:
    return -len(completion) / 1000


def overlong(completion_ids: list[int], max_new_tokens: int) -> float:
    """DAPO's soft penalty (arXiv 2503.14476): it falls from 0 to -1 over the last part of the allowed tokens."""
    left = (max_new_tokens - len(completion_ids)) / (PENALISED_SHARE * max_new_tokens)
    return min(max(left - 1, -1.0), 0.0)


BUILT_IN: dict[str, Callable[..., float | None]] = {
    "gsm8k": gsm8k,
    "last_number": last_number,
    "math": math,
    "exact": exact,
    "format": marked,
    "length": length,
    "overlong": overlong,
}


def _required_number(answer: Any) -> Decimal:
    if (number := gold_number(str(answer))) is None:
        raise ValueError(f"the reference answer {answer!r:.60} is no number")
    return number


def _far_apart(gold: Any, given: Any) -> bool:
    """math-verify rounds to six places, so all tiny numbers are equal to it."""
    try:
        small, large = sorted((abs(complex(gold)), abs(complex(given))))
    except (TypeError, ValueError, OverflowError):
        return False
    return large < 1e-3 and large - small > 1e-3 * large
