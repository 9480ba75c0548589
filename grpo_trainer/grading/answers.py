"""Finds the one final answer in a text, by the rules that docs/rewards.md states."""

import re
from collections.abc import Iterator
from decimal import Decimal

# A comma belongs to a number only between thousands.
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_ANY_NUMBER = re.compile(
    rf"(?:(?<![\w)])[-\u2212]\$?)?{_DIGITS}"
)  # After a digit, letter or bracket, a dash subtracts.
_SIGNED = rf"(?P<sign>[-+]?)\s?[$€£]?\s?(?P<inner>-?)(?P<digits>(?>{_DIGITS}))"
_GOES_ON = r"\w|[,.:]\d|\s*[-+*/^=\u00d7]\s*[-(\d]| \d|\s+(?:or\b|hundred|thousand|[mb]illion)"
_LEADING_NUMBER = re.compile(rf"{_SIGNED}(?!{_GOES_ON})")
_NUMBERED_HEADING = re.compile(r"\d\d?[.)] +[A-Z]")
_UNIT = re.compile(r"[^\d\\^]*")
_DECORATION = re.compile(r"\\(?:text(?:bf|rm)?|math(?:bf|rm)|mbox)\b|\\[,!;]|\\(?=[$% ])|\\[()\[\]]|\*\*")
_MARK = re.compile(r"\\boxed\s*\{|####(?!#)")
_BRACE = re.compile(r"\\.|[{}]")
_ANSWER_LINE = re.compile(r"(?i)\banswer\**[ \t]*:\**\s*+(.+)")
_PLACEHOLDER = re.compile(r"(?i)#?n/a|na|nan|null|#(?:value!|ref!|div/0!|name\?|num!)|[-?\u2013\u2014]|proof|notfound")
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end) ?\{[^{}]*\}|\\[a-zA-Z]+")
_PROSE = re.compile(r"\b(?:[^\W\d]{2,}+,? ){2}[^\W\d]{2}|[\u4e00-\u9fff]{8}")
LONGEST_ANSWER = 1000


def last_number(text: str) -> Decimal | None:
    numbers = _ANY_NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", numbers[-1]).replace("\u2212", "-")) if numbers else None


def marked_answer(text: str) -> str | None:
    """What the last closed \\boxed{} holds; or without one, the rest of the line after the last ####."""
    if "\\boxed" not in text and "####" not in text:  # Quick, as a data set's million answers may come by.
        return None
    return boxed_answer(text) or next((answer for answer, _ in _marks(text)), None)


def stated_answer(text: str) -> str | None:
    """The rest of the line after the last "Answer:", as DAPO's prompts ask for it."""
    lines = _ANSWER_LINE.findall(text)
    return lines[-1][:LONGEST_ANSWER].strip(" *.") if lines else None


def boxed_answer(text: str) -> str | None:
    return next((answer for answer, boxed in _marks(text) if boxed), None)


def marked_number(text: str) -> Decimal | None:
    """A box must hold a number and at most its unit. #### counts only before a number, as it is also a heading."""
    for answer, boxed in _marks(text):
        if boxed:
            return as_number(answer)
        if (found := _LEADING_NUMBER.match(plain := _plain(answer))) and not _NUMBERED_HEADING.match(plain):
            return _value(found)
    return None


def as_number(text: str) -> Decimal | None:
    """For a text that is one number, with at most a currency and a unit."""
    found = _LEADING_NUMBER.match(plain := _plain(text))
    return _value(found) if found and _UNIT.fullmatch(plain, found.end()) else None


def lacks_final_answer(reference: str) -> bool:
    """True for a reference that gives nothing to compare with: a proof, other prose, or a word for "none"."""
    if len(reference) <= 60 and not reference.endswith((".", "\u3002")):  # "Rio de Janeiro" is no sentence.
        return is_placeholder(reference)
    return not marked_answer(reference) and bool(_PROSE.search(_LATEX_WORDS.sub("", reference[:LONGEST_ANSWER])))


def is_placeholder(reference: str) -> bool:
    """True for what spreadsheets and data sets write where there is no answer."""
    return _PLACEHOLDER.fullmatch(reference) is not None


def _marks(text: str) -> Iterator[tuple[str, bool]]:
    """The last first. Each answer, and whether it is boxed."""
    for mark in reversed(list(_MARK.finditer(text))):
        rest = text[mark.end() : mark.end() + LONGEST_ANSWER]
        if mark[0] == "####":
            if line := rest.lstrip().partition("\n")[0].strip():
                yield line, False
            continue
        depth = 1
        for brace in _BRACE.finditer(rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                yield rest[: brace.start()].strip(), True
                break


def _plain(text: str) -> str:
    plain = _DECORATION.sub("", text.replace("{,}", ",").replace("\u2212", "-"))
    return plain.replace("{", " ").replace("}", " ").strip()


def _value(found: re.Match[str]) -> Decimal:
    return Decimal(("-" if "-" in found["sign"] + found["inner"] else "") + found["digits"].replace(",", ""))
