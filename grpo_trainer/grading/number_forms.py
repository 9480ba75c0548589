"""Reads reference answers that are numbers as spreadsheets write them: 2,5 and 7.000, 7- and 1.2E+03."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal

from grpo_trainer.grading.answers import marked_answer

_SPACES = " '\u2019\u00a0\u202f\u2009"
_FORM = re.compile(
    rf"(?P<opening>\()?(?P<sign>[-+\u2212]?)(?:[$€£] ?)?(?P<digits>[0-9](?:[.,{_SPACES}]?[0-9]){{0,99}})"
    r"(?P<exponent>E[-+][0-9]{1,2}|e[-+]?[0-9]{1,2})?(?P<minus>[-\u2212])?(?:\s?[$€£%])?(?(opening)\))"
)
_WITH_MARK = {
    mark: re.compile(rf"(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{other}{_SPACES}][0-9]{{3}})+)(?:[{mark}][0-9]+)?")
    for mark, other in (".,", ",.")
}


@dataclass(frozen=True)
class NumberForms:
    """The answers that the built-in graders would misread, or not take for numbers."""

    respelt: dict[str, str] = field(default_factory=dict)
    """Those whose value is certain, with its plain spelling."""
    doubtful: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Those with two readings, of which the graders take the first."""


def read_numbers(answers: Iterable[str], delimiter: str) -> NumberForms:
    """The other answers of the column, and a CSV file's delimiter, show which mark is the decimal one."""
    # Only in a file with semicolons is a solution's final number likely to be in a spreadsheet's spelling.
    final = {answer: (delimiter == ";" and marked_answer(answer)) or answer for answer in answers}
    forms = {answer: found for answer, number in final.items() if (found := _FORM.fullmatch(number))}
    readings = {answer: _readings(found) for answer, found in forms.items()}
    shown = {answer: next(iter(values)) for answer, values in readings.items() if len(values) == 1}
    # Elsewhere 2,5 may be a list, and only the like of 1.234,5 shows a decimal comma.
    has_comma = any(mark == "," and (delimiter in (";", "\t") or "." in answer) for answer, mark in shown.items())
    has_point = "." in shown.values()
    is_settled = has_comma != has_point or not (has_comma or delimiter == ";")
    if has_comma and delimiter != ";":  # A few odd rows must not multiply the many others by 1,000.
        is_settled &= sum(len(set(values.values())) == 2 for values in readings.values()) <= len(shown)
    numbers = NumberForms()
    for answer, values in readings.items():
        found = forms[answer]
        if not values or (shown.get(answer) == "," and not has_comma):
            continue
        if len(set(values.values())) == 2 and not is_settled:
            numbers.doubtful[answer] = values["."], values[","]
            continue
        value = values.get("," if has_comma else ".") or values[shown[answer]]
        if found["opening"]:
            numbers.doubtful[answer] = value, f"-{value.lstrip('-')}"
        elif found["exponent"] or found["minus"] or value != values.get(".") or set(_SPACES) & set(found["digits"]):
            numbers.respelt[answer] = value
    return numbers


def _readings(found: re.Match[str]) -> dict[str, str]:
    """The number under each decimal mark that its digits allow."""
    sign = "-" if found["minus"] or found["sign"] in ("-", "\u2212") else ""
    values = {}
    for mark, pattern in _WITH_MARK.items():
        if pattern.fullmatch(found["digits"]):
            digits = re.sub(rf"[^0-9{mark}]", "", found["digits"]).replace(",", ".")
            values[mark] = format(Decimal(sign + digits + (found["exponent"] or "")), "f")
    return values
