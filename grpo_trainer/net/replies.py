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
        raise Refused(
            status,
            f"{peer} refuses this role's token, or the lack of one",
            "give both the same GRPO_TOKEN",
            code="token_refused",
        )
    if status >= 400 and (refusal := _refusal_in(status, body)):
        raise refusal
    if status == 422:  # Atropos's own API explains in another shape.
        raise Refused(status, f"{peer} refused {path}: {body[:300].decode(errors='replace')}", code="request_invalid")
    if status >= 500:
        raise Refused(
            status, f"{path} failed with HTTP {status} on {peer}", "its log has the cause", code="peer_failed"
        )
    try:
        if status < 400:
            return msgspec.json.decode(body or b"null", type=reply_type)
    except msgspec.DecodeError:
        pass
    raise UserError(
        f"Something other than {peer} answered {path} (HTTP {status})",
        "check the port, and what runs on it",
        code="wrong_peer",
    )


def _refusal_in(status: int, body: bytes) -> Refused | None:
    """The error that a reply states. One of vLLM's own has only a message."""
    try:
        error = msgspec.json.decode(body)["error"]
        if "cause" in error:
            return Refused(status, str(error["cause"]), str(error["remedy"]), code=str(error["code"]))
        return Refused(status, str(error["message"]), code="peer_refused") if error["message"] else None
    except (msgspec.DecodeError, KeyError, TypeError):
        return None
