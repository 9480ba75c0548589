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


def own_token() -> str | None:
    """The token that this role was given, if any."""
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


def token_demanded_on(host: str, trusted_network: bool) -> str | None:
    """The token that a role which listens on this host asks its callers for, if it asks for one."""
    if is_loopback(host) or trusted_network:
        return None
    if token := own_token():
        return token
    raise UserError(
        f"--host {host} is open to other machines",
        f"give every role the same {VARIABLE} or {FILE_VARIABLE}, or pass --trusted-network",
        code="token_missing",
    )


def read_token_once() -> None:
    """Call at a command's start, so that a bad token shows at once, and the token's file may go away."""
    if token := own_token():
        os.environ[VARIABLE] = token


def without_token() -> dict[str, str]:
    """The environment for a child that calls no role, and may run code that a model wrote."""
    return {name: value for name, value in os.environ.items() if name not in (VARIABLE, FILE_VARIABLE)}


def is_admitted(path: str, authorization: str, token: str | None) -> bool:
    """True if a request may pass: it has the token, or none is asked of it."""
    if token is None or path == "/health":
        return True
    scheme, _, given = authorization.strip().partition(" ")
    offered = given.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
    if scheme.lower() == "basic":  # All that an Atropos environment can send to the API, as a URL's password.
        with suppress(ValueError):
            offered = base64.b64decode(given).partition(b":")[2]
    return hmac.compare_digest(offered, token.encode())
