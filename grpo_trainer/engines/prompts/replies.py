"""From a completion's ids to an assistant's message, with its reasoning and its tool calls."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from grpo_trainer.engines.prompts.call_formats import CALL_FORMATS, PLAIN, REASONING_TAGS, Fields
from grpo_trainer.engines.prompts.forms import Message
from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.engines.prompts.traces import REASONING_FIELDS
from grpo_trainer.wire.limits import too_deep
from grpo_trainer.wire.prompts import Reply

_JSON_WORDS = {"true": True, "false": False, "null": None}


class ReplyParser:
    """Reads completions by one response template."""

    def __init__(self, template: ChatTemplate, response_template: dict[str, Any]) -> None:
        self._template, self._with_calls = template, response_template
        fields = dict(response_template["fields"])
        # JSON and Python say what type a value has, and a schema must not turn their "007" into 7.
        self._needs_schemas = fields.pop("tool_calls", {}).get("content") in ("xml-inline", "kv-lines")
        self._without_calls = response_template | {"fields": fields}

    def parse(self, prompt_ending: list[int], completion: list[int], tools: list[Any] | None) -> Reply:
        """Calls are looked for only if there are tools. If one cannot be read, all stay in the text."""
        if completion and completion[-1] in self._template.turn_ids:
            completion = completion[:-1]
        prefix, text = self._template.decode(prompt_ending), self._template.decode(completion)
        try:
            return Reply(self._message(prefix, text, tools))
        except (ValueError, KeyError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
            return Reply(self._message(prefix, text, None), _in_brief(error.__cause__ or error))

    def _message(self, prefix: str, text: str, tools: list[Any] | None) -> Message:
        found = self._template.tokenizer.parse_response(
            text,
            self._with_calls if tools else self._without_calls,
            prefix=prefix,
            tools=tools if self._needs_schemas else None,
        )
        calls = [call for each in found.get("tool_calls") or () for call in _calls_in(each)]
        reasoning = "".join(found.get(name) or "" for name in REASONING_FIELDS).strip()
        content = found.get("content") or ("" if calls or reasoning else text)
        # A plain reply keeps its white space, so that it gives the same ids when it is sent back.
        message: Message = {"role": "assistant", "content": content if content == text else content.strip()}
        message |= {name: value for name, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value}
        if too_deep([[message]]):
            raise ValueError("its arguments are nested too deeply")
        # Neither NaN nor half a character can travel, and the keys of Python's dicts must become texts.
        return json.loads(json.dumps(message, allow_nan=False, ensure_ascii=False).encode())


def plain_parser(template: ChatTemplate) -> ReplyParser:
    """A parser that knows no tool calls."""
    return ReplyParser(template, _response_template(PLAIN, template.source))


def call_parsers(template: ChatTemplate) -> Iterator[tuple[str, ReplyParser]]:
    """A parser for each known format of a call, by the format's name."""
    for name, fields in CALL_FORMATS.items():
        yield name, ReplyParser(template, _response_template(fields, template.source))
    if own := getattr(template.tokenizer, "response_template", None):
        with suppress(KeyError, TypeError, AttributeError):
            yield "the tokenizer's response template", ReplyParser(template, own)


def _response_template(fields: Fields, chat_template: str) -> dict[str, Any]:
    """Reasoning is taken out of the text only if the chat template names its tags, and so can put it back."""
    tags = next((each for each in REASONING_TAGS if each[1] in chat_template), None)
    if tags is None or "reasoning_content" in fields:
        return {"fields": fields, "start_anchor_pattern": r"\Z"}
    reasoning = {"open": tags[0], "close": tags[1], "repeats": True, "join": "\n"}
    # Of the prompt, only a tag that opens the reasoning at its very end belongs to the reply.
    anchor = rf"\A.+?(?=(?:{re.escape(tags[0])}\s*)?\Z)"
    return {"fields": fields | {"reasoning_content": reasoning}, "start_anchor_pattern": anchor}


def _calls_in(found: Any) -> Iterator[dict[str, Any]]:
    """A response template checks no shape."""
    for function in _python_calls(found) if isinstance(found, str) else [found["function"]]:
        if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
            raise ValueError("it names no tool")
        arguments = function.get("arguments", None if len(function) > 1 else {})
        if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
            raise ValueError("it has no object of arguments")
        yield {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _python_calls(text: str) -> Iterator[dict[str, Any]]:
    """Read `[f(a=1), g()]`, or a call on each line. Nothing is evaluated but literals."""
    for line in _JsonWords().visit(ast.parse(text)).body or [None]:
        value = line.value if isinstance(line, ast.Expr) else None
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError("write it as name(argument=value)")
            arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            yield {"name": ast.unparse(call.func), "arguments": arguments}


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _in_brief(error: BaseException) -> str:
    """For the model to read, so without the parser's own terms."""
    if isinstance(error, KeyError) or "transform" in str(error):
        return "it lacks the tool's name or its arguments"
    first_line = re.sub(r": <ast\..*", "", str(error).partition("\n")[0])
    return first_line[:200].encode(errors="replace").decode()
