"""The checks that configs share. Each error names the flag."""

import math
from typing import Any
from urllib.parse import urlsplit

from grpo_trainer.errors import UserError


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def require(holds: bool, message: str) -> None:
    if not holds:
        raise UserError(message)


def in_range(config: Any, *fields: str, low: float, high: float = math.inf, above: bool = False) -> None:
    """Each field is None, or finite and within the bounds. `above` leaves out `low` itself."""
    bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" if high < math.inf else "")
    for field in fields:
        value = getattr(config, field)
        if value is not None:
            within = math.isfinite(value) and (low < value if above else low <= value) and value <= high
            require(within, f"{flag(field)} is {value}; give a number that is {bounds}.")


def is_port(config: Any, field: str) -> None:
    in_range(config, field, low=1, high=65535)


def is_url(field: str, url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    require(valid, f"{flag(field)} is '{url}'; give a URL such as http://127.0.0.1:8000.")
