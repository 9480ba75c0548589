"""A function's JSON schema, from its type hints and its Google-style docstring.

The shape is that of transformers' `get_json_schema`, which chat templates expect, and an environment cannot import.
"""

import inspect
import re
import textwrap
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from grpo_trainer.errors import UserError

Schema = dict[str, Any]

_SECTION = re.compile(r"^[ \t]*(Args|Arguments|Returns|Raises):", re.MULTILINE)
_ARGUMENT = re.compile(r"^(\w+)(?: \(.*?\))?:(.*(?:\n(?!\S).*)*)", re.MULTILINE)
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


def name_of(function: Callable[..., Any]) -> str:
    """The name by which the model calls a function."""
    return str(getattr(_inner(function), "__name__", type(function).__name__))


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those that the model may give. What a `partial` has bound is not among them."""
    bound = function.keywords if isinstance(function, partial) else ()
    parameters = inspect.signature(function).parameters.items()
    return {name: each for name, each in parameters if name not in bound and each.kind is not each.VAR_POSITIONAL}


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """A function's type hints, evaluated."""
    inner = inspect.unwrap(_inner(function))
    inner = inner if inspect.isroutine(inner) else type(inner).__call__
    try:
        # A function that was pickled keeps only the globals that its body uses.
        return typing.get_type_hints(inner, vars(typing) | getattr(inner, "__globals__", {}), include_extras=True)
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        cause = f"The type hints of the tool {name_of(function)} cannot be read ({error})"
        raise UserError(cause, "import what they name, or give its JSON schema too", code="tool_invalid") from None


def schema_of(function: Callable[..., Any]) -> Schema:
    """What the model is told of a function."""
    name, hints = name_of(function), hints_of(function)
    summary, *rest = _SECTION.split(inspect.getdoc(_inner(function)) or "")
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    described = dict(_ARGUMENT.findall(textwrap.dedent(sections.get("Args") or sections.get("Arguments", ""))))
    parameters = {key: each for key, each in parameters_of(function).items() if each.kind is not each.VAR_KEYWORD}

    properties = {}
    for key in parameters:
        try:
            properties[key] = _schema_of_type(hints[key])
        except (KeyError, TypeError, RecursionError):
            fault = f"the type {hints[key]!r:.60}, which has no JSON schema" if key in hints else "no type hint"
            raise UserError(
                f"The argument '{key}' of the tool {name} has {fault}",
                "annotate it with str, int, float, bool, Literal, or a list, dict or dataclass of those",
                code="tool_invalid",
            ) from None
        if key in described:
            properties[key]["description"] = " ".join(described[key].split())
    arguments: Schema = {"type": "object", "properties": properties}
    if required := [key for key, each in parameters.items() if each.default is each.empty]:
        arguments["required"] = required

    schema: Schema = {"name": name, "description": summary.strip(), "parameters": arguments}
    with suppress(KeyError, TypeError, RecursionError):  # A result of any type can be shown as text.
        schema["return"] = _schema_of_type(hints["return"])
        if returns := sections.get("Returns", "").strip():
            schema["return"]["description"] = returns
    return {"type": "function", "function": schema}


def _inner(function: Callable[..., Any]) -> Any:
    return function.func if isinstance(function, partial) else function


def _schema_of_type(hint: Any) -> Schema:
    schema = msgspec.json.schema(hint)
    return _simplified(schema, schema.pop("$defs", {}))


def _simplified(schema: Any, definitions: dict[str, Schema]) -> Any:
    """Templates follow no references, and look for a `type` in every schema."""
    if not isinstance(schema, dict):
        return schema
    simplify = partial(_simplified, definitions=definitions)
    result = {key: value for key, value in schema.items() if key not in ("$ref", "title", "anyOf")}
    if "$ref" in schema:
        result = simplify(definitions[schema["$ref"].rpartition("/")[2]]) | result
    if "anyOf" in schema:
        choices = [simplify(each) for each in schema["anyOf"] if each != {"type": "null"}]
        if len(choices) > 1 and all(each.keys() == {"type"} for each in choices):
            choices = [{"type": sorted(each["type"] for each in choices)}]
        result = (choices[0] if len(choices) == 1 else {"anyOf": choices}) | result
        result |= {"nullable": True} if {"type": "null"} in schema["anyOf"] else {}
    if "enum" in schema:
        types = sorted({_JSON_TYPES[type(each)] for each in schema["enum"]})
        result = {"type": types[0] if len(types) == 1 else types} | result
    result |= {key: simplify(schema[key]) for key in ("items", "additionalProperties") if key in schema}
    if "prefixItems" in schema:
        result["prefixItems"] = list(map(simplify, schema["prefixItems"]))
    if "properties" in schema:
        result["properties"] = {key: simplify(each) for key, each in schema["properties"].items()}
    return result
