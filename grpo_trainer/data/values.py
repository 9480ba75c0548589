"""The values of cells: JSON read within our limits, and objects that pandas or `datasets` wrote as text."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from grpo_trainer.errors import UserError
from grpo_trainer.wire import limits

ENCODER = msgspec.json.Encoder(enc_hook=str, decimal_format="number")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_PYTHON_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
    |(?P<skipped>[\s,)]+|array\(|np\.\w+\(|dtype=[^)]*+|shape=\([\d, ]*+\))
    |(?P<number>-?\d+\.?\d*(?:e[-+]?\d+)?)
    |(?P<name>None|True|False|nan)
    |(?P<mark>[][{}:])
    |(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_JSON_NAMES = {"None": "null", "True": "true", "False": "false", "nan": "null"}


def _integer(digits: str) -> int:
    if len(digits) > limits.NUMBER_CHARACTERS:
        raise _unfit_number(digits)
    return int(digits)


def _decimal(digits: str) -> Decimal:
    """A Decimal, so that 1.10 stays 1.10."""
    with suppress(ArithmeticError):
        if len(digits) <= limits.NUMBER_CHARACTERS and math.isfinite(float(digits)):
            return Decimal(digits)
    raise _unfit_number(digits)


def _unfit_number(digits: str) -> UserError:
    shown = digits if len(digits) < 30 else f"{digits[:12]}... ({len(digits)} characters)"
    return UserError(f"the number {shown} is out of range", "put it in quotes, as text", code="number_out_of_range")


DECODER = json.JSONDecoder(parse_float=_decimal, parse_int=_integer)


def too_deep(levels: int = limits.ROW_NESTING) -> UserError:
    return UserError(f"it is nested over {levels} levels deep", "flatten it", code="nested_too_deep")


def check_value(value: Any, levels: int = limits.ROW_NESTING) -> bool:
    """Refuse what could not be sent to another process. Returns whether all its numbers are finite."""
    level, finite = [value], True
    for _ in range(levels + 1):
        inner: list[Any] = []
        for each in level:
            if isinstance(each, str):
                if not each.isascii() and (half := _SURROGATE.search(each)):
                    raise UserError(
                        f"it holds half a character, {half[0]!a}, as of an emoji that was cut",
                        "remove that half",
                        code="half_a_character",
                    )
            elif isinstance(each, dict):
                inner += (*each, *each.values())
            elif isinstance(each, list):
                inner += each
            elif isinstance(each, float):
                finite &= math.isfinite(each)
        if not (level := inner):
            return finite
    raise too_deep(levels)


def json_value(value: Any) -> Any:
    """The value as a grader gets it: a Decimal as a number, NaN as null, and a date as text."""
    return msgspec.json.decode(ENCODER.encode(value))


def text_of(value: Any) -> str:
    """A cell as a prompt's or an answer's text. It is empty for null and NaN."""
    if isinstance(value, str):
        return value.strip()
    if value is None or value != value:
        return ""
    if isinstance(value, float | Decimal) and abs(Decimal(str(value)).adjusted()) < 100:
        return format(Decimal(str(value)), "f")
    if isinstance(value, list) and len(value) == 1:
        return text_of(value[0])
    return ENCODER.encode(value).decode()


def number_in(text: str) -> int | float | None:
    """The number that JSON would read this text as. 007 is none."""
    with suppress(ValueError, RecursionError):
        if (
            type(number := json.loads(text)) in (int, float)
            and re.fullmatch(r"-?[\d.]+", text)
            and math.isfinite(float(text))
        ):
            return number if len(text) <= limits.NUMBER_CHARACTERS else None
    return None


def object_in(value: Any) -> Any:
    """The list or object that a text spells, in JSON or as Python and numpy print it. Else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for as_json in (str, _python_as_json):
            try:
                found = DECODER.decode(as_json(value))
            except (ValueError, SyntaxError, RecursionError):
                continue
            check_value(found)
            return found
    return value


def is_python_text(value: Any) -> bool:
    """True for a list or an object that is spelt as Python prints it, and is no JSON."""
    if object_in(value) is value:
        return False
    with suppress(ValueError):
        return DECODER.decode(value) is None
    return True


def is_json_text(value: Any) -> bool:
    """True for a list or an object that has texts in it, and is spelt as JSON. pandas would not write it so."""
    return isinstance(value, str) and '"' in value and "'" not in value and not is_python_text(value)


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """A copy whose objects have no null members, at any depth, but those named in `kept`."""
    if isinstance(value, dict):
        return {name: without_nulls(each, kept) for name, each in value.items() if each is not None or name in kept}
    return [without_nulls(each, kept) for each in value] if isinstance(value, list) else value


def _python_as_json(text: str) -> str:
    """numpy prints no commas between items, so `ast.literal_eval` would fail, or join two texts into one."""
    pieces = ["["]
    for token in _PYTHON_TOKEN.finditer(text):
        piece = token[0]
        match token.lastgroup:
            case "skipped":
                continue
            case "other":
                raise ValueError(f"{piece!r} is no part of a value")
            case "text":
                with warnings.catch_warnings(action="ignore"):  # Of an unknown escape, which stays as it is.
                    piece = json.dumps(ast.literal_eval(piece) if "\\" in piece else piece[1:-1])
            case "number":
                piece = re.sub(r"\.(?!\d)", ".0", piece)
            case "name":
                piece = _JSON_NAMES[piece]
        if pieces[-1] not in ("[", "{", ":") and piece not in ("]", "}", ":"):
            pieces.append(",")
        pieces.append(piece)
    return "".join(pieces[1:])
