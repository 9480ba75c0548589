"""What both clients share: a request's headers, and how a reply becomes a wire type or an error."""

from typing import Any

import msgspec

from grpo_trainer.errors import Refused, UserError
from grpo_trainer.net.token import own_token


def request_headers() -> dict[str, str]:
    token = own_token()
    return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})


def read_reply(peer: str, path: str, status: int, body: bytes, reply_type: Any) -> Any:
    """`peer` names the other role and its URL."""
    if status == 401:
        raise Refused(status, f"{peer} refuses this role's token, or the lack of one; give both the same GRPO_TOKEN.")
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
