"""The ids that go between a completion and the model's next turn.

What the model wrote is never rendered again. The template renders a stand-in for it, and the ids after that are taken.
"""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from grpo_trainer.engines.prompts.forms import Message
from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.errors import Refused
from grpo_trainer.wire.problems import Messages

_QUESTION = {"role": "user", "content": "?"}
_LABEL = f"1{secrets.randbelow(10**20):020}"


def ids_after(template: ChatTemplate, last_id: int, observation: Messages, variables: dict[str, Any]) -> list[int]:
    """The ids of an observation and the next generation prompt, to follow a completion that ended with `last_id`."""
    if observation[0]["role"] == "tool":  # Some templates show a result only after a call.
        with suppress(Refused):
            return after_calls(template, last_id, observation, variables)
    chats = [[_QUESTION, {"role": "assistant", "content": each}, *observation] for each in "ab"]
    first, second = (template.encode(chat, variables).ids[::-1] for chat in chats)
    ids = first[: shared_length(first, second)][::-1]
    return ids[1:] if ids[:1] == [last_id] else ids  # The model may have ended its turn itself.


def after_calls(template: ChatTemplate, last_id: int, observation: Messages, variables: dict[str, Any]) -> list[int]:
    """As `ids_after`, for an observation that begins with tools' results."""
    results = list(takewhile(lambda message: message["role"] == "tool", observation))
    results = [{"tool_call_id": f"call{at:05}"} | each for at, each in enumerate(results)]
    calls = [_call_of(each, _LABEL if each is results[-1] else "") for each in results]
    calling: Messages = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
    alone = template.ids_behind(_LABEL, calling, variables, generation_prompt=False)
    answered = template.ids_behind(_LABEL, [*calling, *results, *observation[len(results) :]], variables)

    # What both have is the rest of the call, which the model has written in its own way.
    end = len(as_sampled(template, alone[: shared_length(alone, answered)]))
    if not end:
        return answered
    if answered[end : end + 1] == [last_id]:  # The model has opened the result, as GLM does.
        return answered[end + 1 :]
    closing = answered[end - 1]
    if closing == last_id or closing not in template.turn_ids:
        return answered[end:]
    # One end of a turn does for another, such as Llama's <|eom_id|> for its <|eot_id|>.
    is_closed = last_id in template.stop_ids and closing in _ending_of_reply(template, variables)
    return answered[end if is_closed else end - 1 :]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of two sequences' common prefix."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def as_sampled(template: ChatTemplate, ids: list[int]) -> list[int]:
    """Cut a rendered turn where sampling would stop. A template may add a newline, or even the next turn's header."""
    end = next((at + 1 for at, token in enumerate(ids) if token in template.stop_ids), len(ids))
    while end and template.decode(ids[end - 1 : end]).isspace():
        end -= 1
    return ids[:end]


def _call_of(result: Message, argument: str) -> dict[str, Any]:
    function = {"name": result.get("name") or "tool", "arguments": {"x": argument}}
    return {"id": result["tool_call_id"], "type": "function", "function": function}


def _ending_of_reply(template: ChatTemplate, variables: dict[str, Any]) -> list[int]:
    chat = [_QUESTION, {"role": "assistant", "content": _LABEL}]
    return template.ids_behind(_LABEL, chat, variables, generation_prompt=False)
