"""Says why a call's prompt does not extend a sample. The cause is for people: only ids decide what is trained."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import msgspec

from grpo_trainer.engines.prompts.forms import text_of
from grpo_trainer.envs.agents.chat import Choice, Json
from grpo_trainer.wire.prompts import PromptRequest

CAUSES = {
    "new_chat": "the agent began another chat, as for a sub-agent",
    "rewritten": "the agent changed or dropped earlier messages, as for a summary",
    "repeated": "the agent sent the same messages again, or asked for several choices",
    "branch": "another call had already gone on from that turn",
    "reply_changed": "the agent changed the model's reply, or left it or its reasoning out",
    "tools_changed": "the agent changed the tools, or the template's variables",
    "template": "the chat template writes an earlier turn otherwise than the model did",
    "retokenized": "the model's text was cut into other tokens than the tokenizer would choose",
}


@dataclass(frozen=True)
class _Prefix:
    """Stands for a text or a list of ids, which each call of a long episode would otherwise keep whole."""

    length: int
    digest: int

    @classmethod
    def of(cls, items: str | tuple[int, ...]) -> "_Prefix":
        return cls(len(items), hash(items))

    def begins(self, items: str | tuple[int, ...]) -> bool:
        return hash(items[: self.length]) == self.digest


@dataclass(frozen=True)
class _Call:
    variables: int
    ids: _Prefix
    text: _Prefix


class ForkFinder:
    """Compares each call with the earlier ones, in a time that is linear in its prompt.

    A chat is known by a hash that is chained over its messages, so every beginning of a chat has one too.
    """

    def __init__(self) -> None:
        self._openings: set[int] = set()
        self._asked: set[int] = set()
        self._answered: dict[int, _Call] = {}
        """By the chat that was asked, with its reply."""

    def note(self, request: PromptRequest, prompt_text: str, choice: Choice) -> str:
        """Remember a call. Returns the key in `CAUSES` that would explain it, if it starts a sample."""
        turn, variables = choice.turn, _digest(request.chat_template_kwargs)
        messages = map(_essence, [*(request.messages or ()), choice.message])
        *chats, answered = accumulate(messages, lambda earlier, message: hash((earlier, message)))
        cause = self._cause(chats, variables, tuple(turn.prompt), prompt_text)
        self._openings.add(chats[0])
        self._asked.add(chats[-1])
        ids, text = _Prefix.of((*turn.prompt, *turn.ids)), _Prefix.of(prompt_text + turn.text)
        self._answered[answered] = _Call(variables, ids, text)
        return cause

    def _cause(self, chats: list[int], variables: int, ids: tuple[int, ...], text: str) -> str:
        if chats[-1] in self._asked:
            return "repeated"
        for chat in reversed(chats):
            if earlier := self._answered.get(chat):
                if earlier.ids.begins(ids):
                    return "branch"
                if earlier.variables != variables:
                    return "tools_changed"
                return "retokenized" if earlier.text.begins(text) else "template"
            if chat in self._asked:
                return "reply_changed"
        return "rewritten" if chats[0] in self._openings else "new_chat"


def _essence(message: Json) -> int:
    """A hash of what a message says. Clients send a reply back with other nulls, ids and spacing than it had."""
    calls = [
        (each["function"]["name"], _parsed(each["function"].get("arguments")))
        for each in message.get("tool_calls") or ()
    ]
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    return _digest([message["role"], text_of(message.get("content")), reasoning, calls])


def _parsed(arguments: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return msgspec.json.decode(arguments)
    return arguments


def _digest(value: Any) -> int:
    return hash(msgspec.json.encode(value, order="sorted"))
