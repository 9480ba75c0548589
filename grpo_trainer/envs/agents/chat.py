"""OpenAI's chat completions: what an agent asks for, and the reply, whole or as a stream."""

import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from grpo_trainer.engines.prompts.forms import text_of, with_calls
from grpo_trainer.envs.recorder import Turn
from grpo_trainer.errors import Refused
from grpo_trainer.wire.limits import NESTING, too_deep
from grpo_trainer.wire.problems import Messages

Json = dict[str, Any]
_Count = Annotated[int, Meta(ge=1)]

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "tool_choice": ("auto", "none"),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
}
"""Fields that the endpoint does not follow, each with the values that ask for nothing."""
_LABELS = ("model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")
"""Fields that change no reply on any server."""


class _Function(Struct):
    name: str


class _Tool(Struct):
    """What a tool, or a call of one, must be like. It may have other fields."""

    function: _Function
    type: Literal["function"] = "function"


class _Message(Struct):
    role: str
    tool_calls: list[_Tool] | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    """The fields of a request that the endpoint follows. As in OpenAI's API, null stands for a default."""

    messages: Annotated[Messages, Meta(min_length=1)]
    tools: list[Json] | None = None
    tool_choice: Any = None
    n: _Count | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: str | Annotated[list[str], Meta(max_length=64)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    return_token_ids: bool | None = None
    chat_template_kwargs: Json | None = None
    """This and `return_token_ids` are vLLM's."""

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def stop_texts(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))


@dataclass(frozen=True)
class Choice:
    """A sampled turn, and the message that it reads as."""

    turn: Turn
    message: Json
    """As templates take it: the content is a text, and a call's arguments are an object."""
    met_stop_text: bool


def read_request(fields: Json) -> ChatRequest:
    """Check the body of a request."""
    request = msgspec.convert(fields, ChatRequest)
    msgspec.convert(request.messages, list[_Message])
    msgspec.convert(request.tools, list[_Tool] | None)
    request.messages = list(map(_for_templates, request.messages))
    if too_deep([request.messages, request.tools, request.chat_template_kwargs]):
        raise Refused(400, f"The request is nested over {NESTING} levels deep.", code="over_limit")
    if fields.get("functions") or (request.chat_template_kwargs or {}).get("tools"):
        cause = "The request has 'functions', or tools among its chat_template_kwargs"
        raise Refused(400, cause, "send them as 'tools'", code="option_unsupported")
    return request


def _for_templates(message: Json) -> Json:
    """Clients send a call's arguments as text, and null for fields that a template expects to be absent."""

    def as_object(arguments: Any) -> Any:
        with suppress(TypeError, msgspec.DecodeError):
            return msgspec.json.decode(arguments, type=Json)
        return arguments

    present = {name: value for name, value in message.items() if name == "content" or value not in (None, [])}
    return with_calls(present, "arguments", as_object)


def unfollowed(fields: Json, settings: Json) -> Json:
    """What a request asks for that the endpoint does not know, or that the run's sampling `settings` overrule."""
    neutral = _NEUTRAL | {name: (value,) for name, value in settings.items()}
    followed = {*ChatRequest.__struct_fields__, *_LABELS} - neutral.keys()
    return {
        name: value
        for name, value in fields.items()
        if name not in followed and value not in (None, *neutral.get(name, ()))
    }


def whole_reply(request: ChatRequest, choices: list[Choice], model: str) -> Json:
    """The reply as one object."""
    prompt, written = choices[0].turn.prompt, sum(len(each.turn.ids) for each in choices)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": index} | _choice(request, each) for index, each in enumerate(choices)],
        "usage": {"prompt_tokens": len(prompt), "completion_tokens": written, "total_tokens": len(prompt) + written},
        **({"prompt_token_ids": prompt} if request.return_token_ids else {}),
    }


def as_events(request: ChatRequest, reply: Json) -> bytes:
    """A whole reply as server-sent events."""
    head = {name: reply[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks = [head | {"choices": [piece]} for choice in reply["choices"] for piece in _pieces(choice)]
    if request.return_token_ids:
        chunks[0]["prompt_token_ids"] = reply["prompt_token_ids"]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append(head | {"choices": [], "usage": reply["usage"]})
    return b"".join(b"data: %b\n\n" % each for each in (*map(msgspec.json.encode, chunks), b"[DONE]"))


def _choice(request: ChatRequest, choice: Choice) -> Json:
    turn = choice.turn
    entries: Iterator[Json] = (
        {"token": f"token_id:{token}", "logprob": logprob, "bytes": None, "top_logprobs": []}
        for token, logprob in zip(turn.ids, turn.logprobs, strict=True)
    )
    message, has_calls = with_calls(choice.message, "arguments", text_of), "tool_calls" in choice.message
    return {
        "message": message | {"content": message["content"] or None} if has_calls else message,
        "finish_reason": "tool_calls" if has_calls and turn.finish_reason == "stop" else turn.finish_reason,
        "logprobs": {"content": list(entries)} if request.logprobs else None,
        **({"token_ids": turn.ids} if request.return_token_ids else {}),
    }


def _pieces(choice: Json) -> Iterator[Json]:
    """A choice as the deltas that add up to it: its role, its texts, each tool call, and how it ended."""
    message = choice["message"]
    deltas = [{"role": "assistant"}]
    deltas += [{name: message[name]} for name in ("reasoning_content", "content") if message.get(name) is not None]
    calls: list[Json] = [
        {"tool_calls": [{"index": at} | call]} for at, call in enumerate(message.get("tool_calls", ()))
    ]
    for delta in (*deltas, *calls):
        yield {"index": choice["index"], "delta": delta, "finish_reason": None}
    yield {name: value for name, value in choice.items() if name != "message"} | {"delta": {}}
