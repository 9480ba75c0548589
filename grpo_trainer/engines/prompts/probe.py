"""Asks a chat template how it writes tool calls, and whether it rewrites history, by rendering a few chats."""

from contextlib import suppress
from typing import Any

from grpo_trainer.engines.prompts.forms import Message
from grpo_trainer.engines.prompts.observations import after_calls, as_sampled, shared_length
from grpo_trainer.engines.prompts.replies import ReplyParser, call_parsers, plain_parser
from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.errors import Refused
from grpo_trainer.wire.problems import Messages
from grpo_trainer.wire.prompts import PROMPT_ENDING, Reply, TemplateCheck

_NAME, _CITY, _RESULT, _THOUGHT, _ANSWER = "probe_forecast", "La Paz, Bolivia", "27182818", "31415926", "16180339"
_PARAMETERS = {
    "days": {"type": "integer", "description": "How many."},
    "town": {"type": "string", "description": "Where."},
}
_SCHEMA = {"type": "object", "properties": _PARAMETERS, "required": ["days", "town"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "The weather.", "parameters": _SCHEMA}}]
_QUESTION = {"role": "user", "content": "Will it rain?"}
_ANSWERED = {"role": "tool", "name": _NAME, "tool_call_id": "call00001", "content": _RESULT}


class ProbedTemplate:
    """A chat template under given variables, with the parser that a probe call has survived."""

    def __init__(self, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self._template, self._variables = template, variables | {"tools": _TOOLS}
        self._parser, self.check = plain_parser(template), TemplateCheck()
        try:
            self._probe_tools()
        except Refused as error:
            self.check.refusal = error.cause
            self._parser, self._variables = plain_parser(template), variables
        with suppress(Refused):
            self.check.rewrites_after_user = self._rewrites({"role": "assistant", "content": _ANSWER}, _QUESTION)

    def parse(self, prompt_ending: list[int], completion: list[int], tools: list[Any] | None) -> Reply:
        """Read a completion. More calls than the template can show count as malformed."""
        reply = self._parser.parse(prompt_ending, completion, tools)
        if len(reply.message.get("tool_calls", ())) > 1 and not self.check.parallel_calls:
            return Reply(self._parser.parse(prompt_ending, completion, None).message, "make one call at a time")
        return reply

    def _probe_tools(self) -> None:
        template, check = self._template, self.check
        if _NAME not in self._text([_QUESTION]):
            raise _refusal("The chat template ignores tools, so the model would never see them")
        try:
            prompt, completion = self._written(_calling(1))
        except Refused as error:
            raise _refusal(f"The chat template cannot write a tool call ({error.cause})") from None
        parsers = (each for each in call_parsers(template) if _survives(each[1], _calling(1), prompt, completion))
        if (found := next(parsers, None)) is None:
            raise _refusal(f"The chat template writes a call in no known format: {template.decode(completion)!r:.300}")
        try:
            following = after_calls(template, completion[-1], [_ANSWERED], self._variables)
        except Refused as error:
            raise _refusal(f"The chat template cannot show a tool's result ({error.cause})") from None
        if _RESULT not in template.decode(following):
            raise _refusal("The chat template does not put a tool's result after the call")
        check.call_format, self._parser = found
        if completion[-1] in template.turn_ids and not template.stop_ids & {completion[-1], *following[:1]}:
            check.missing_stop = template.decode(completion[-1:])
        check.rewrites_after_result = self._rewrites(_calling(1), _ANSWERED)
        with suppress(Refused):
            check.parallel_calls = _survives(self._parser, _calling(2), *self._written(_calling(2)))

    def _written(self, message: Message) -> tuple[list[int], list[int]]:
        """The ids of a prompt, and those that a model would sample after it to write this message."""
        prompt = self._template.encode([_QUESTION], self._variables).ids
        whole = self._template.encode([_QUESTION, message], self._variables, generation_prompt=False).ids
        start = shared_length(prompt, whole)
        return whole[:start], as_sampled(self._template, whole[start:])

    def _rewrites(self, message: Message, following: Message) -> bool:
        """True if the next prompt does not begin with the last one and what the model has written after it."""
        prompt = self._text([_QUESTION])
        thinking = message | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
        if self._text([_QUESTION, thinking], generation_prompt=False).startswith(prompt):  # Else thinking is off.
            message = thinking
        written = self._text([_QUESTION, message], generation_prompt=False)
        end = max(written.rfind(each) for each in (_CITY, _ANSWER))
        later = self._text([_QUESTION, message, following])
        return not (later.startswith(prompt) and later.startswith(written[:end]))

    def _text(self, messages: Messages, generation_prompt: bool = True) -> str:
        return self._template.decode(self._template.encode(messages, self._variables, generation_prompt).ids)


def _calling(count: int) -> Message:
    functions = ({"name": _NAME, "arguments": {"days": 3 + at, "town": _CITY}} for at in range(count))
    calls = [{"id": f"call{at:05}", "type": "function", "function": each} for at, each in enumerate(functions, 1)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _survives(parser: ReplyParser, message: Message, prompt: list[int], completion: list[int]) -> bool:
    try:
        read = parser.parse(prompt[-PROMPT_ENDING:], completion, _TOOLS).message.get("tool_calls", ())
    except Exception:  # A tokenizer's own response template can raise anything.
        return False
    return [each["function"] for each in read] == [each["function"] for each in message["tool_calls"]]


def _refusal(cause: str) -> Refused:
    return Refused(400, cause, code="tools_unsupported")
