"""Turns an HTTP reply into a wire type or an error, for both clients."""

from typing import Any

import msgspec

from grpo_trainer.errors import Refused, UserError

JSON_HEADERS = {"Content-Type": "application/json"}


def read_reply(peer: str, path: str, status: int, body: bytes, reply_type: Any) -> Any:
    """`peer` names the other role and its URL."""
    if status >= 400 and (message := _error_message(body)):
        raise Refused(status, message)
    if status == 422:  # Atropos's own API explains in another shape.
        raise Refused(status, f"{peer} refused {path}: {body[:300].decode(errors='replace')}")
    if status >= 500:
        raise Refused(status, f"{path} failed with HTTP {status} on {peer}; its log has the cause.")
    try:
        if status < 400:
            return msgspec.json.decode(body or b"null", type=reply_type)
    except msgspec.DecodeError:
        pass
    raise UserError(
        f"Something other than {peer} answered {path} (HTTP {status}); check the port, and what runs on it."
    )


def _error_message(body: bytes) -> str | None:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return None
