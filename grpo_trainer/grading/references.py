"""Looks at all the reference answers of a data set: chooses the grader that suits them, and names the odd rows."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, islice

from grpo_trainer.base.logs import NEWS
from grpo_trainer.errors import UserError
from grpo_trainer.grading.answers import is_placeholder, lacks_final_answer, marked_answer
from grpo_trainer.grading.graders import COMPARING, NUMERIC, gold_number
from grpo_trainer.grading.number_forms import NumberForms, read_numbers

log = logging.getLogger(__name__)

ODD_SHARE = 0.1
"""Fewer rows than this share are more likely mistakes than another kind of task."""
_LATEX = re.compile(
    r"\\(?:[dt]?frac|sqrt|pi|infty|circ|cdot|times|pm|left|text|mbox|math[a-z]+|begin|cup|[lg]eq?|neq?|in|log|ln|sin"
    r"|cos|tan|cot|binom|overline|alpha|beta|theta)(?![a-zA-Z])|^\$.+\$$"
)
_NUMBER = r"-?(?:0|[1-9]\d*+)(?:\.\d+)?"
_BEYOND_DOUBT = re.compile(r"-?(?:0|[1-9][0-9]*+)(?:\.(?:[0-9]{4,}|[0-9][0-9]?))?")
_CODE_OR_WORD = re.compile(r"^0\d|[^\W\d]")
_FRACTION_OR_POINT = re.compile(rf"{_NUMBER} ?/ ?[1-9]\d*|\({_NUMBER}(?:, ?{_NUMBER})++[])]|\[{_NUMBER}, ?{_NUMBER}\)")
_SYMBOLS = re.compile(r"(?:[-+*/^=<>(){}\d., ]|[a-z](?![a-z]{2}))++")
_OPERATION = re.compile(r"\^|[a-z]\)? ?[+*/=<>] ?[-(\w]|[\d)] ?[+*/=<>] ?\d*+[a-z]|\b[a-z] - \w|\d[a-df-z]-\d")
_ASKS_FOR_MARK = re.compile(r"\\boxed|Answer: \$Answer")


@dataclass(frozen=True)
class References:
    """The reference answers of a data set."""

    answers: Sequence[str]
    place: Callable[[int], str]
    """Where each stands."""
    delimiter: str = ""
    """That of a CSV file."""

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each answer occurs, but for numbers that have only one reading anywhere."""
        return Counter(filterfalse(_BEYOND_DOUBT.fullmatch, self.answers))

    @cached_property
    def maths(self) -> list[str]:
        """The answers that are mathematics, and more than a number."""
        return [each for each in self.counts if _is_maths(each)]

    @cached_property
    def numbers(self) -> NumberForms:
        decimals = (each for each in self.answers if "." in each and each not in self.counts)
        found = read_numbers([*self.counts, *islice(decimals, 1)], self.delimiter)  # One shows the decimal mark.
        if not ((found.respelt or found.doubtful) and self.maths):
            return found
        # Beside formulas, 2,5 may be two roots, and 0- a limit.
        doubtful = {each: (each, value) for each, value in found.respelt.items() if re.search(",|-$", each)}
        respelt = {each: value for each, value in found.respelt.items() if each not in doubtful}
        return NumberForms(respelt, doubtful | {each: two for each, two in found.doubtful.items() if each[0] != "("})

    def count(self, some: Collection[str]) -> int:
        """The rows that have one of these answers."""
        return sum(self.counts[each] for each in some)

    def name(self, some: Collection[str]) -> str:
        """For a message: the first row that has one of these answers, and how many others do."""
        first, more = next(iter(some)), self.count(some) - 1
        return f"{self.place(self.answers.index(first))}{f' and {more} more' * (more > 0)}: the answer {first!r:.60}"


def usual_grader(references: References, first_prompt: str) -> str:
    """The built-in grader that suits the answers. No one row decides it without being named."""
    total, counts = len(references.answers), references.counts
    boxed_rows = references.count([each for each in counts if "\\boxed" in each])
    is_marked = _ASKS_FOR_MARK.search(first_prompt)
    if boxed_rows * 2 >= total:
        return _math(is_marked)
    maths, forms = references.maths, references.numbers
    formulas = set(maths)
    texts = [each for each in counts if not (each in formulas or each in forms.respelt or _is_plain_number(each))]
    maths_rows, text_rows = references.count(maths), references.count(texts)

    is_lone_formula = maths_rows == 1 and not is_marked
    if (maths or is_marked) and (text_rows * 2 < total or boxed_rows > max(1, total * ODD_SHARE)):
        if is_lone_formula and total * ODD_SHARE > 1:
            raise _no_grader(references, maths)
        if maths and not is_marked and total > 1 and (is_lone_formula or maths_rows < total * ODD_SHARE):
            log.warning("%s is no plain number, so math grades every row; see --reward", references.name(maths))
        return _math(is_marked)
    if forms.doubtful and all(each in forms.doubtful for each in texts):
        raise UserError(_two_readings(references), "write it as the one that is meant", code="number_ambiguous")
    if not texts:
        return "last_number"
    is_odd = text_rows < total * ODD_SHARE or (text_rows == 1 and total > 2)
    if is_odd or texts[0].startswith("[") or all(map(is_placeholder, texts)):
        raise _no_grader(references, texts)
    if texts[0].startswith("{"):
        log.warning("%s is an object, which exact compares as text; see --reward", references.name(texts))
    elif text_rows * 2 <= total:
        log.warning("%s is no number, so exact grades every row, the numbers too; see --reward", references.name(texts))
    return "exact"


def respelt_answers(references: References, graders: set[str]) -> dict[str, str]:
    """The plain spellings that graders of numbers get in place of the file's. Other graders get the file's text."""
    forms, compares_numbers = references.numbers, bool(graders & {*NUMERIC, "math"})
    if forms.doubtful and (compares_numbers or (references.delimiter and "exact" not in graders)):
        log.warning("%s; write it as the one that is meant", _two_readings(references))
    if not (forms.respelt and compares_numbers):
        return {}
    log.warning("%s is read as %s", references.name(forms.respelt), next(iter(forms.respelt.values())))
    return forms.respelt


def require_answers(references: References, graders: set[str]) -> None:
    """Refuse a reference answer that one of the graders could not use."""
    if graders & set(COMPARING) and "" in references.counts:
        raise UserError(
            f"{references.place(references.answers.index(''))}: its answer is empty",
            "fill it in, remove the row, or give --reward a function",
            code="cell_empty",
        )
    if references.delimiter and "" in references.counts and any(references.answers):  # It may be a sheet's footer.
        log.warning("%s is empty, so graders get None", references.name([""]))
    if graders & set(NUMERIC):
        respelt = references.numbers.respelt
        if others := [each for each in references.counts if each not in respelt and gold_number(each) is None]:
            raise UserError(
                f"{references.name(others)} is no number",
                "write it as 1234.5, or choose another --reward",
                code="answer_not_number",
            )
    unboxed = (each for each in references.counts if "\\boxed{" not in each)
    if "math" in graders and (proofs := list(filter(lacks_final_answer, unboxed))):
        log.warning(
            "%s has no final answer to compare with, so math leaves its completions unscored; "
            "mark one with \\boxed{}, or remove the row",
            references.name(proofs),
        )


def _math(is_asked_for: object) -> str:
    if not is_asked_for:
        hint = "--system-prompt can ask for that, and --reward exact takes a bare one"
        log.info("math pays only for an answer in \\boxed{}, or after #### or Answer:; %s", hint, extra=NEWS)
    return "math"


def _is_plain_number(answer: str) -> bool:
    """007 is a code, and "3 May" a date."""
    return not _CODE_OR_WORD.search(marked_answer(answer) or answer) and gold_number(answer) is not None


def _is_maths(answer: str) -> bool:
    """Dates, codes and telephone numbers are not."""
    if _is_plain_number(answer) or lacks_final_answer(answer):
        return False
    if marked_answer(answer) or _LATEX.search(answer) or _FRACTION_OR_POINT.fullmatch(answer):
        return True
    return len(answer) < 200 and bool(_SYMBOLS.fullmatch(answer) and _OPERATION.search(answer))


def _two_readings(references: References) -> str:
    doubtful = references.numbers.doubtful
    return "{} may mean {} or {}".format(references.name(doubtful), *next(iter(doubtful.values())))


def _no_grader(references: References, odd: list[str]) -> UserError:
    place = references.place(references.answers.index(odd[0]))
    return UserError(
        f"{place}: no grader is the obvious one for the answer {odd[0]!r:.60}",
        "mend or remove the row, or choose a --reward",
        code="no_grader",
    )
