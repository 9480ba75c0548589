"""Who is let in, before any route."""

import socket
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

from grpo_trainer.errors import Refused
from grpo_trainer.net.token import is_admitted

MAY_BE_TYPED = ("/health", "/status", "/v1/weights")


def check_caller(path: str, headers: Mapping[str, str], own_address: str, token: str | None) -> None:
    """Refuse a caller without `token`, where there is one, and any web page.

    `headers` must ignore letter case. `own_address` is the address that the request came to.
    """
    if not is_admitted(path, headers.get("authorization", ""), token):
        raise Refused(
            401,
            "This role listens off loopback",
            "send its token as a Bearer token, or as a password",
            code="token_refused",
        )
    if refusal := _refusal_of_browser(path, headers, own_address, token):
        raise Refused(403, refusal, code="browser_refused")


def _refusal_of_browser(path: str, headers: Mapping[str, str], own_address: str, token: str | None) -> str | None:
    """Any page that the user has open can send requests to a port on loopback."""
    site = headers.get("sec-fetch-site")
    from_browser = site is not None or "origin" in headers or headers.get("user-agent", "").startswith("Mozilla/")
    if from_browser and not (site == "none" and path in MAY_BE_TYPED):
        return f"A browser may only open {', '.join(MAY_BE_TYPED)} from its address bar; use a client such as curl."
    # A page can point its own name at loopback, and then passes for our own origin.
    if ip_address(own_address).is_loopback and not (token or _is_own_name(headers.get("host", "localhost"))):
        return "This role is on loopback, and answers to no foreign Host name; call it as 127.0.0.1 or localhost."
    return None


def _is_own_name(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("localhost", socket.gethostname().lower()) or bool(ip_address(name))
    except ValueError:
        return False
