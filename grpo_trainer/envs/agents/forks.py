"""Says why a call's prompt does not extend a sample. The cause is for people: only ids decide what is trained."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import msgspec

from grpo_trainer.engines.prompts.forms import text_of
from grpo_trainer.envs.agents.chat import Choice, Json
from grpo_trainer.wire.images import by_reference, source_of, with_image_parts
from grpo_trainer.wire.problems import Messages
from grpo_trainer.wire.prompts import PromptRequest

CAUSES = {
    "new_chat": "the agent began another chat, as for a sub-agent",
    "rewritten": "the agent changed or dropped earlier messages, as for a summary",
    "repeated": "the agent sent the same messages again, or asked for several choices",
    "branch": "another call had already gone on from that turn",
    "reply_changed": "the agent changed the model's reply, or left it or its reasoning out",
    "tools_changed": "the agent changed the tools, or the template's variables",
    "stop_text": "a stop text ended the turn, and OpenAI's replies leave that out",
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
    met_stop_text: bool


class ForkFinder:
    """Compares each call with the earlier ones, in a time that is linear in its prompt.

    A chat is known by a hash that is chained over its messages, so every beginning of a chat has one too.
    """

    def __init__(self) -> None:
        self._openings: set[int] = set()
        self._asked: set[int] = set()
        self._answered: dict[int, _Call] = {}
        """By the chat that was asked, with its reply."""
        self.open_chats: dict[int, Messages] = {}
        """The chats that no later call has gone on with. The latest is last."""

    def note(self, request: PromptRequest, prompt_text: str, choice: Choice) -> str:
        """Remember a call. Returns the key in `CAUSES` that would explain it, if it starts a sample."""
        turn, variables = choice.turn, _digest(request.chat_template_kwargs)
        messages = map(_essence, [*(request.messages or ()), choice.message])
        *chats, answered = accumulate(messages, lambda earlier, message: hash((earlier, message)))
        cause = self._cause(chats, variables, tuple(turn.prompt), prompt_text)
        gone_on = {*chats, answered}
        self._openings.add(chats[0])
        self._asked.add(chats[-1])
        ids, text = _Prefix.of((*turn.prompt, *turn.ids)), _Prefix.of(prompt_text + turn.text)
        self._answered[answered] = _Call(variables, ids, text, choice.met_stop_text)
        self.open_chats = {chat: kept for chat, kept in self.open_chats.items() if chat not in gone_on}
        self.open_chats[answered] = [
            {"content": None} | each for each in by_reference([*(request.messages or ()), choice.message])
        ]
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
                if earlier.met_stop_text:
                    return "stop_text"
                return "retokenized" if earlier.text.begins(text) else "template"
            if chat in self._asked:
                return "reply_changed"
        return "rewritten" if chats[0] in self._openings else "new_chat"


def _essence(message: Json) -> int:
    """A hash of what a message says. Clients send a reply back with other fields than it had."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [(each["name"], each.get("arguments")) for each in functions]
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    [message] = with_image_parts(by_reference([message]), lambda part: {"type": "text", "text": str(source_of(part))})
    return _digest([message["role"], text_of(message.get("content")), reasoning, calls])


def _digest(value: Any) -> int:
    return hash(msgspec.json.encode(value, order="sorted"))
