"""The checks that configs share. Each error names the flag."""

import math
import re
from typing import Any
from urllib.parse import urlsplit

import msgspec

from grpo_trainer.errors import UserError


def flag(field: str) -> str:
    """The flag that sets a field."""
    return "--" + field.replace("_", "-")


def require(holds: bool, cause: str, remedy: str = "", *, code: str) -> None:
    """Raise a UserError unless the condition holds."""
    if not holds:
        raise UserError(cause, remedy, code=code)


def in_range(config: Any, *fields: str, low: float, high: float = math.inf, above: bool = False) -> None:
    """Each field is None, or finite and within the bounds. `above` leaves out `low` itself."""
    bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" if high < math.inf else "")
    for field in fields:
        value = getattr(config, field)
        if value is not None:
            within = math.isfinite(value) and (low < value if above else low <= value) and value <= high
            require(within, f"{flag(field)} is {value}", f"give a number that is {bounds}", code="flag_invalid")


def is_port(config: Any, field: str) -> None:
    in_range(config, field, low=1, high=65535)


def is_url(field: str, url: str, variable: str | None = "GRPO_TOKEN") -> None:
    """`variable` is where the peer's secret belongs, if it can have one."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    require(
        "@" not in url.partition("//")[2].partition("/")[0],
        f"{flag(field)} holds a password, which would reach logs and configs",
        f"put the token in {variable}" if variable else "leave it out",
        code="password_in_url",
    )
    require(valid, f"{flag(field)} is '{url}'", "give a URL such as http://127.0.0.1:8000", code="flag_invalid")


def json_object(field: str, text: str | None, example: str) -> dict[str, Any]:
    """Read a flag that holds a JSON object. One that is not given holds an empty one."""
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise UserError(
            f"{flag(field)} is no JSON object ({error})", f"write it as '{example}'", code="flag_invalid"
        ) from None


def layer_indices(field: str, text: str, layer_count: int = 10_000) -> set[int]:
    """Read a list such as 0-3,28."""
    found: set[int] = set()
    for item in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", item)
        require(
            span is not None,
            f"{flag(field)} is '{text}'",
            "give layer numbers and ranges, such as 0-3,28",
            code="flag_invalid",
        )
        assert span
        first, last = int(span[1]), int(span[2] or span[1])
        require(
            first <= last < layer_count,
            f"{flag(field)} has '{item}'",
            f"count upwards within 0-{layer_count - 1}",
            code="flag_invalid",
        )
        found.update(range(first, last + 1))
    return found
