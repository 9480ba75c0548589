"""Reads posted groups, and keeps the text of their per-token fields, so that these are never encoded again."""

from typing import NamedTuple

import msgspec

from grpo_trainer.wire.rollouts import Group


class _PerToken(msgspec.Struct):
    """Lists of numbers alone, so no unknown field can hide in their text. An empty Raw means that one was not sent."""

    tokens: msgspec.Raw = msgspec.Raw()
    masks: msgspec.Raw = msgspec.Raw()
    inference_logprobs: msgspec.Raw = msgspec.Raw()
    advantages: msgspec.Raw = msgspec.Raw()
    ref_logprobs: msgspec.Raw = msgspec.Raw()
    distill_token_ids: msgspec.Raw = msgspec.Raw()
    distill_logprobs: msgspec.Raw = msgspec.Raw()


class Post(NamedTuple):
    group: Group
    """To check, and to change, but for the per-token fields: `text` overrules those."""
    text: _PerToken = _PerToken()

    def encode(self) -> bytes:
        sent = {name: text for name, text in msgspec.structs.asdict(self.text).items() if text}
        return msgspec.json.encode(msgspec.structs.replace(self.group, **sent))


def read_post(body: bytes) -> Post:
    try:
        return Post(msgspec.json.decode(body, type=Group), msgspec.json.decode(body, type=_PerToken))
    except msgspec.ValidationError:
        # Atropos lets 2.0 or "2" stand for 2. A trainer need not, so such a group is encoded afresh.
        return Post(msgspec.json.decode(body, type=Group, strict=False))


def read_posts(body: bytes) -> list[Post]:
    """The list is read whole, so that an error names the group's place in it."""
    try:
        return list(
            map(Post, msgspec.json.decode(body, type=list[Group]), msgspec.json.decode(body, type=list[_PerToken]))
        )
    except msgspec.ValidationError:
        return list(map(Post, msgspec.json.decode(body, type=list[Group], strict=False)))
