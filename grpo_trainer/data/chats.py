"""Reads a row's chat and tools, in OpenAI's layout or ShareGPT's, as the messages that chat templates take."""

import re
from typing import Any

from grpo_trainer.data.values import check_value, json_value, object_in, text_of, without_nulls
from grpo_trainer.errors import UserError
from grpo_trainer.wire import limits
from grpo_trainer.wire.images import is_image_part
from grpo_trainer.wire.problems import Messages

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function", "ipython"), "tool"),
}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{(?=.*?["'](?:role|from)["']\s*:)""", re.DOTALL)


def looks_like_chat(text: str) -> bool:
    """True if the text begins as a list of messages does, in JSON or as Python prints one."""
    return _CHAT_AS_TEXT.match(text) is not None


def chat_in(text: str) -> list[Any] | None:
    """The messages that a cell holds as text. A list of other objects is only a text."""
    found = object_in(text) if looks_like_chat(text) else None
    if isinstance(found, list) and ({"role", "content"} <= found[0].keys() or is_sharegpt(found)):
        return found
    return None


def is_sharegpt(chat: Any) -> bool:
    return isinstance(chat, list) and all(isinstance(each, dict) and {"from", "value"} <= each.keys() for each in chat)


def read_chat(chat: Any, keeps_images: bool = False) -> Messages:
    """The messages with the roles' usual names, and all their other keys but those that are null."""
    if not isinstance(chat, list):
        raise _no_chat("it is one object, not a list of messages")
    messages, has_question = [], False
    for each in chat:
        is_plain = (
            type(each) is dict
            and len(each) == 2
            and type(each.get("content")) is str
            and each.get("role") in ("user", "system", "assistant")
        )
        messages.append(each if is_plain else _message(each, chat, keeps_images))
        has_question = has_question or messages[-1]["role"] != "assistant"
    if not has_question:
        raise UserError("its chat has no question", "fill it in, or remove the row", code="chat_malformed")
    return messages


def content_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def read_tools(cell: Any, null_filled: bool, wraps: bool) -> list[Any] | None:
    """A cell's list of schemas, or None if it holds something else. `wraps` gives a bare function OpenAI's form."""
    tools = object_in(cell)
    if not isinstance(tools, list):
        return None if text_of(cell) else []
    if not all(isinstance(each, dict) and (each.get("name") or each.get("function")) for each in tools):
        return None
    check_value(tools, limits.CHAT_NESTING)
    # Only under these names can a schema mean a null.
    tools = without_nulls(json_value(tools), kept=() if null_filled else ("default", "const"))
    return [{"type": "function", "function": each} if wraps and "function" not in each else each for each in tools]


def _message(given: Any, chat: list[Any], keeps_images: bool) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise _no_chat(f"it holds {given!r:.40}")
    check_value(given, limits.CHAT_NESTING)
    # Arrow gives each message the keys of all the others, as null, and templates ask `'tool_calls' in message`.
    names = {"from": "role", "value": "content"} if given.get("role") is None else {}
    message = {names.get(name, name): each for name, each in json_value(given).items() if each is not None}
    if not isinstance(role := message.get("role"), str):
        raise _no_chat("a message has no role")
    if (spelt := role.strip().lower()) not in ROLES:
        raise UserError(
            f"its chat has the role {role!r:.40}",
            "use system, developer, user, assistant or tool",
            code="role_unknown",
        )
    message["role"] = ROLES[spelt]
    if spelt == "function_call" and "tool_calls" not in message:
        message |= {"content": "", "tool_calls": _calls(message.get("content"))}
    elif "function_call" in message and "tool_calls" not in message:  # OpenAI's older form, which no template reads.
        message["tool_calls"] = _calls(message.pop("function_call"))
    elif "tool_calls" in message:
        # A null argument may be meant, unless even the question has been given the key.
        is_filled = all(isinstance(each, dict) and "tool_calls" in each for each in chat)
        calls = object_in(message["tool_calls"])
        message["tool_calls"] = without_nulls(calls) if is_filled else calls
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
    if media := [name for name in ("image", "images") if message.get(name)]:
        raise _unseen(f"a message with {media[0]!r}")
    if "content" in message:
        message["content"] = _content(message["content"], message["role"], keeps_images)
    elif message["role"] not in ("assistant", "tool"):
        raise _no_chat(f"a {message['role']} message has no content")
    elif "content" in given:
        message["content"] = None
    return message


def _calls(value: Any) -> list[dict[str, Any]]:
    """ShareGPT has the name and the arguments of one call, or of several, as a message's text."""
    calls = found if isinstance(found := object_in(value), list) else [found]
    if not all(isinstance(each, dict) and "name" in each for each in calls):
        raise _no_chat('a function_call is not {"name": ..., "arguments": ...}')
    check_value(calls, limits.CHAT_NESTING - 3)
    return [{"type": "function", "function": each} for each in json_value(calls)]


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's files have a call's arguments as JSON text, which many templates would put in quotes."""
    if not isinstance(call, dict):
        return call
    if "function" in call:
        return call | {"function": _with_parsed_arguments(call["function"])}
    if isinstance(text := call.get("arguments"), str) and isinstance(arguments := object_in(text or {}), dict):
        check_value(arguments, limits.CHAT_NESTING - 4)
        return call | {"arguments": json_value(arguments)}
    return call


def _content(content: Any, role: str, keeps_images: bool) -> Any:
    if isinstance(content, list) and content and all(isinstance(each, dict) and "type" in each for each in content):
        parts = without_nulls(content)
        others = [each for each in parts if not (keeps_images and role != "assistant" and is_image_part(each))]
        kinds = [str(each.get("type")) for each in others if not isinstance(each.get("text"), str)]
        if media := [each for each in kinds if re.search("image|audio|video|file", each)]:
            raise _unseen(f"a part of type {media[0]!r:.40}")
        if not kinds:
            return parts
    if isinstance(content, str) or role == "tool":  # Templates print a tool's other results as JSON.
        return content
    raise _no_chat(f"a message's content is {content!r:.40}")


def _unseen(what: str) -> UserError:
    cause = f"its chat has {what}, which the model would not see"
    return UserError(
        cause, "remove that; only a vision model sees images, as parts of a message's content", code="part_not_text"
    )


def _no_chat(why: str) -> UserError:
    return UserError(f"its prompt is no chat ({why})", "give each message a role and a text", code="chat_malformed")
