"""A chat as the report shows it: reasoning, text, tool calls and results, each a passage of its own."""

import json
from typing import Any, NamedTuple

from grpo_trainer.wire.images import by_reference, is_image_part, source_of

MOST_PASSAGES = 100
PASSAGE_CHARACTERS = 3000
CHAT_CHARACTERS = 20_000


class Passage(NamedTuple):
    """One part of a message."""

    label: str
    text: str
    kind: str = "text"
    """text, reasoning, call or result; or image, whose text is its reference."""


def passages_of(message: Any) -> list[Passage]:
    """The parts of one message. An environment of another project's may put anything there."""
    if not isinstance(message, dict):
        return [Passage("", _as_text(message))]
    role, content = str(message.get("role", ""))[:20], message.get("content")
    if isinstance(content, list) and any(map(is_image_part, content)):
        return [
            passage
            for part in by_reference([message])[0]["content"]
            for passage in (
                [Passage("image", str(source_of(part))[:100], "image")]
                if is_image_part(part)
                else passages_of(message | {"content": part.get("text", part) if isinstance(part, dict) else part})
            )
        ]
    if role == "tool":
        name = message.get("name")
        return [Passage(f"result of {name!s:.40}" if name else "result", _as_text(content), "result")]
    thoughts = [message[name] for name in ("reasoning_content", "reasoning", "thinking") if message.get(name)]
    calls = message.get("tool_calls") or []
    return [
        *(Passage("reasoning", _as_text(each), "reasoning") for each in thoughts[:1]),
        *([Passage(role, _as_text(content))] if content or not (thoughts or calls) else []),
        *(Passage("call", _call_text(each), "call") for each in (calls if isinstance(calls, list) else [calls])),
    ]


def shown_chat(messages: list[Any], characters: int = CHAT_CHARACTERS) -> list[Passage]:
    """The whole chat, if a page can hold it. Else middles go, of the longest passages first: a grader reads the end."""
    passages = [passage for message in messages for passage in passages_of(message)]
    if (extra := len(passages) - MOST_PASSAGES) > 0:
        half = MOST_PASSAGES // 2
        passages = [*passages[:half], Passage("", f"[{extra} passages left out]"), *passages[-half:]]
    half = max(_longest_allowed([len(each.text) for each in passages], characters) // 2, 20)
    return [
        each._replace(text=f"{each.text[:half]}\n[{extra} characters left out]\n{each.text[-half:]}")
        if (extra := len(each.text) - 2 * half) > 1 and each.kind != "image"
        else each
        for each in passages
    ]


def _longest_allowed(lengths: list[int], total: int) -> int:
    """What short passages leave of the total is shared among the long ones."""
    for at, length in enumerate(sorted(lengths)):
        if length > (share := min(total // (len(lengths) - at), PASSAGE_CHARACTERS)):
            return share
        total -= length
    return PASSAGE_CHARACTERS


def _call_text(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        return _as_text(call)
    return f"{function['name']}({_as_text(function.get('arguments'))})"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
