"""The shared token that a role asks for when it listens off loopback."""

import base64
import hmac
import os
from contextlib import suppress
from pathlib import Path

from grpo_trainer.errors import UserError
from grpo_trainer.net.ports import is_loopback

VARIABLE, FILE_VARIABLE = "GRPO_TOKEN", "GRPO_TOKEN_FILE"
SHORTEST = 16
_DEMANDED_VARIABLE = "GRPO_DEMAND_TOKEN"
"""Private: set in a role that asks for it."""


def own_token() -> str | None:
    token, path = os.environ.get(VARIABLE), os.environ.get(FILE_VARIABLE)
    try:
        token = token or (path and Path(path).read_text("utf-8-sig", "replace"))
    except OSError as error:
        raise UserError(
            f"Cannot read {path} ({error.strerror})", f"check {FILE_VARIABLE}", code="file_unreadable"
        ) from None
    if not (token or path):
        return None
    token = (token or "").strip()
    if len(token) < SHORTEST or not all("!" <= each <= "~" for each in token):
        raise UserError(
            f"The token must be {SHORTEST} or more ASCII characters, without spaces",
            "try openssl rand -hex 32",
            code="token_invalid",
        )
    return token


def demand_token_on(host: str | None, trusted_network: bool) -> None:
    """Call before listening. `host` is None for a command that does not listen."""
    os.environ.pop(_DEMANDED_VARIABLE, None)
    if token := own_token():
        os.environ[VARIABLE] = token  # The file is read once.
    if host is None or is_loopback(host) or trusted_network:
        return
    if token is None:
        raise UserError(
            f"--host {host} is open to other machines",
            f"give every role the same {VARIABLE} or {FILE_VARIABLE}, or pass --trusted-network",
            code="token_missing",
        )
    os.environ[_DEMANDED_VARIABLE] = "1"


def without_token() -> dict[str, str]:
    """The environment for a child that calls no role, and may run code that a model wrote."""
    return {name: value for name, value in os.environ.items() if name not in (VARIABLE, FILE_VARIABLE)}


def demands_token() -> bool:
    return _DEMANDED_VARIABLE in os.environ


def is_admitted(path: str, authorization: str) -> bool:
    if not demands_token() or path == "/health":
        return True
    scheme, _, given = authorization.strip().partition(" ")
    offered = given.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
    if scheme.lower() == "basic":  # All that an Atropos environment can send to the API, as a URL's password.
        with suppress(ValueError):
            offered = base64.b64decode(given).partition(b":")[2]
    return hmac.compare_digest(offered, os.environ[VARIABLE].encode())
