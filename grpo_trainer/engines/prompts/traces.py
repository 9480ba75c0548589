"""Finds what a template loses of a chat: each piece gets a label, and the rendered text is searched for it."""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpo_trainer.engines.prompts.forms import Message, has_parts, text_of, with_calls
from grpo_trainer.wire.images import is_image_part
from grpo_trainer.wire.problems import Messages

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_STEM = f"{secrets.randbelow(10**12):012}"
_LABEL = re.compile(rf"{_STEM}(\d{{7}})")
_PRINTED_PART = re.compile(rf"""['"]text\\?['"]: ?\\?['"]{_STEM}""")

_WARNINGS = {
    "reasoning": "the chat template drops the reasoning of an assistant's earlier turn, so the model does not see it",
    "reply": "the chat template drops the text of an assistant's earlier turn, so the model does not see it",
    "tools": "the chat template does not show a row's tools to the model; pass --chat-template add-tools",
    "arguments": "the chat template quotes a tool call's arguments, which are given as text; give them as an object",
}


@dataclass(frozen=True)
class Losses:
    """What a template has left out of a chat."""

    refused: list[str]
    """The pieces without which the prompt is another, such as "message 2 (user)"."""
    warnings: list[str]


def losses(messages: Messages, tools: list[Any] | None, render: Callable[[Messages, list[Any] | None], str]) -> Losses:
    """`render` applies the template to a chat and its tools."""
    pieces: list[str] = []

    def label(piece: str, text: Any = "") -> str:
        pieces.append(piece)
        return f"{_STEM}{len(pieces) - 1:07}{text}"

    labelled = [_labelled(message, f"message {at}", label) for at, message in enumerate(messages, 1)]
    schemas = tools and with_calls({"tool_calls": tools}, "name", partial(label, "tools"))["tool_calls"]
    text = render(labelled, schemas)
    if _PRINTED_PART.search(text):
        return Losses(["a list of text parts"], [])
    shown = set(map(int, _LABEL.findall(text)))
    lost = [piece for at, piece in enumerate(pieces) if at not in shown]
    if any(_is_quoted(call, text) for message in messages for call in message.get("tool_calls") or ()):
        lost.append("arguments")
    return Losses(
        [piece for piece in lost if piece not in _WARNINGS], [_WARNINGS[each] for each in _WARNINGS if each in lost]
    )


def _labelled(message: Message, place: str, label: Callable[..., str]) -> Message:
    is_reply = message["role"] == "assistant"
    content: Any = message.get("content")
    piece = "reply" if is_reply else f"{place} ({message['role']})"

    def in_text(text: str) -> str:
        thought, end, rest = text.rpartition("</think>") if is_reply else ("", "", text)
        if thought.replace("<think>", "").strip():
            thought += label("reasoning")
        return thought + end + (label(piece, rest) if rest.strip() else rest)

    if has_parts(content):
        text_of([part for part in content if not is_image_part(part)])  # It refuses any other part that is no text.
        content = [part if is_image_part(part) else part | {"text": in_text(part["text"])} for part in content]
    elif isinstance(content, list):
        content = [{"result": label(piece)}]
    elif content is not None:
        content = in_text(content) if isinstance(content, str) else {"result": label(piece)}
    reasoning = {name: label("reasoning", message[name]) for name in REASONING_FIELDS if message.get(name)}
    labelled = message | reasoning | ({"content": content} if "content" in message else {})
    return with_calls(labelled, "name", partial(label, f"the tool call of {place}"))


def _is_quoted(call: dict[str, Any], text: str) -> bool:
    """True if arguments that were JSON already have been written as JSON once more."""
    arguments = (call.get("function") or call).get("arguments")
    return isinstance(arguments, str) and '"' in arguments and json.dumps(arguments, ensure_ascii=False) in text
