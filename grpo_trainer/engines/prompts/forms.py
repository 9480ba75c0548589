"""The forms in which one chat can be written. Templates differ in which of them they take."""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from grpo_trainer.errors import Refused
from grpo_trainer.wire.images import with_image_parts
from grpo_trainer.wire.problems import Messages

Message = dict[str, Any]
IMAGE_MARK = f"{secrets.randbelow(10**24):024}"
"""Stands for an image in a message that has been made one text."""


def forms_of(messages: Messages, template: str) -> Iterator[Messages]:
    """The chat as it was given, as far as that can be right, and then its other forms."""
    choices: list[list[Callable[[Message], Message]]] = [
        [dict, _developer_as_system] if "developer" in template else [_developer_as_system],
        [dict, _arguments_as_objects, _arguments_as_text],
        [_null_as_empty, dict],  # Many templates would write the word None.
        [dict, _content_as_text, _content_as_parts],
    ]
    seen = []
    for changes in product(*choices):
        form = messages
        for change in changes:
            form = list(map(change, form))
        if form not in seen:
            seen.append(form)
            yield form


def has_parts(content: Any) -> bool:
    """False for a text, and for a tool's result that is some other list or object."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and re.search("text|image|audio|video|file", str(part.get("type"))) for part in content
    )


def text_of(content: Any) -> str:
    """A message's content as one text. Parts that would run into each other get a line each."""
    if not has_parts(content):
        return (
            content if isinstance(content, str) else "" if content is None else json.dumps(content, ensure_ascii=False)
        )
    text = ""
    for part in content:
        if not isinstance(part.get("text"), str):
            raise Refused(
                400,
                f"A message has the part {part!r:.60}",
                "keep to text and, in a chat for a vision model, images",
                code="chat_refused",
            )
        seam = text[-1:] + part["text"][:1]
        text += "\n" * (len(seam.strip()) == 2) + part["text"]
    return text


def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _null_as_empty(message: Message) -> Message:
    return message | {"content": ""} if message.get("content") is None else message


def _content_as_text(message: Message) -> Message:
    [message] = with_image_parts([message], lambda _: {"type": "text", "text": IMAGE_MARK})
    return message if message.get("content") is None else message | {"content": text_of(message["content"])}


def _content_as_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _arguments_as_objects(message: Message) -> Message:
    def parsed(arguments: Any) -> Any:
        with suppress(TypeError, ValueError, RecursionError):
            return json.loads(arguments)
        return arguments

    return with_calls(message, "arguments", parsed)


def _arguments_as_text(message: Message) -> Message:
    return with_calls(message, "arguments", text_of)


def with_calls(message: Message, field: str, change: Callable[[Any], Any]) -> Message:
    """A copy of a message, with one field of each of its tool calls changed."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": changed(call["function"])}
        return call | {field: change(call[field])} if field in call else call

    return message | {"tool_calls": list(map(changed, message["tool_calls"]))} if message.get("tool_calls") else message
