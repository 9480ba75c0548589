"""Loads what --tools names: functions, and JSON schemas."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from grpo_trainer.base.user_code import load_module
from grpo_trainer.envs.tools.schemas import Schema, hints_of, name_of, parameters_of, schema_of
from grpo_trainer.errors import UserError
from grpo_trainer.grading.failures import in_brief
from grpo_trainer.wire.limits import too_deep

_NAME = re.compile(r"[\w.-]{1,128}")


class BadCall(Exception):
    """The model has called a tool wrongly. The message is for the model."""


@dataclass(frozen=True)
class Tool:
    """What the model is told of a tool, and the function that answers its calls, if there is one."""

    schema: Schema
    function: Callable[..., Any] | None = None
    types: dict[str, Any] = field(default_factory=dict)
    """The hints that arguments are converted to."""

    def bound(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The function with a call's arguments, checked against its signature. Raises BadCall."""
        assert self.function
        try:
            inspect.Signature(list(parameters_of(self.function).values())).bind(**arguments)
        except TypeError as error:
            raise BadCall(str(error)) from None
        converted = {}
        for name, value in arguments.items():
            if name in getattr(self.function, "keywords", ()):  # With **kwargs, the signature has let it pass.
                raise BadCall(f"got an unexpected keyword argument {name!r}")
            try:  # Through JSON, so that the function cannot change what the transcript holds.
                hint = self.types.get(name, Any)
                converted[name] = msgspec.json.decode(msgspec.json.encode(value), type=hint, strict=False)
            except msgspec.ValidationError as error:
                raise BadCall(f"argument {name!r}: {error}") from None
        return functools.partial(self.function, **converted)


def load_tools(specs: Iterable[str]) -> dict[str, Tool]:
    """The tools by name. A schema stands for the function of its name, in place of one from the type hints."""
    functions: dict[str, Callable[..., Any]] = {}
    schemas: dict[str, Schema] = {}
    names, load = [], functools.cache(load_module)  # A file's tools share its globals.
    for item in (each for spec in specs for each in _items_of(spec, load)):
        item = item if callable(item) else _checked_schema(item)
        names.append(name := name_of(item) if callable(item) else item["function"]["name"])
        if not _NAME.fullmatch(name):
            raise UserError(f"A tool is called {name!r:.60}", "name it as a function with def", code="tool_invalid")
        kind: dict[str, Any] = functions if callable(item) else schemas
        if name in kind:
            raise UserError(f"Two tools are called {name}", "rename one, or leave it out", code="tool_invalid")
        kind[name] = item
    return {name: _tool(functions.get(name), schemas.get(name)) for name in names}


def name_in(schema: Schema) -> Any:
    """The tool's name, with or without OpenAI's wrapping."""
    wrapped = schema.get("function")
    return (wrapped if isinstance(wrapped, dict) else schema).get("name")


def _tool(function: Callable[..., Any] | None, schema: Schema | None) -> Tool:
    if function is None:
        return Tool(schema or {})
    try:
        by_position = [name for name, each in parameters_of(function).items() if each.kind is each.POSITIONAL_ONLY]
    except ValueError:  # Some built-in functions have no signature.
        by_position = ["its arguments"]
    if by_position or inspect.isclass(function):
        cause = f"The tool {name_of(function)} is no function that takes its arguments by name"
        raise UserError(cause, "wrap it in one", code="tool_invalid")
    return Tool(schema, function) if schema else Tool(schema_of(function), function, hints_of(function))


def _items_of(spec: str, load: Callable[[str, str], ModuleType]) -> list[Any]:
    file, _, name = spec.rpartition(":")
    if file.endswith(".py"):
        if (found := getattr(load(file, "--tools"), name, None)) is None:
            raise UserError(f"{file} defines no '{name}'", "check --tools", code="user_code_invalid")
    elif spec.endswith(".py"):
        found = _public_functions(load(spec, "--tools"))
    elif spec.endswith(".json"):
        found = _read_json(spec)
    else:
        raise UserError(f"--tools is '{spec}'", "give FILE.py, FILE.py:NAME or FILE.json", code="flag_invalid")
    if not (items := list(found) if isinstance(found, list | tuple) else [found]):
        remedy = "define a function whose name has no leading underscore, or list imported ones in __all__"
        raise UserError(f"{spec} has no tools", remedy if spec.endswith(".py") else "add one", code="tool_invalid")
    return items


def _public_functions(module: ModuleType) -> list[Any]:
    """Those that __all__ names, or else those that the file defines itself."""
    if hasattr(module, "__all__"):
        return [getattr(module, name, name) for name in module.__all__]
    public = [each for name, each in vars(module).items() if not name.startswith("_") and callable(each)]
    functions = [each for each in public if inspect.isfunction(inspect.unwrap(each))]
    return list(dict.fromkeys(each for each in functions if inspect.unwrap(each).__module__ == module.__name__))


def _read_json(path: str) -> Any:
    try:
        return msgspec.json.decode(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        remedy = "give --tools a JSON list of schemas, in UTF-8"
        raise UserError(f"Cannot read {path} ({error})", remedy, code="file_unreadable") from None


def _checked_schema(given: Any) -> Schema:
    """A copy in OpenAI's shape, with the keys that templates take for granted."""
    with suppress(TypeError, ValueError, AttributeError, RecursionError):
        schema = msgspec.json.decode(msgspec.json.encode(given))
        if isinstance(name_in(schema), str) and not too_deep([[schema]]):
            function = schema.get("function") or {key: value for key, value in schema.items() if key != "type"}
            function.setdefault("description", "")
            if isinstance(function.setdefault("parameters", {"type": "object", "properties": {}}), dict):
                if unknown := function.keys() & {"input_schema", "inputSchema"}:
                    cause = f"The schema of the tool {function['name']:.60} has {min(unknown)}"
                    raise UserError(cause, "call that 'parameters', as OpenAI does", code="tool_invalid")
                return {"type": "function", "function": function}
    raise UserError(
        f"A tool is {in_brief(given)}",
        "give a function, or a JSON schema with its name, description and parameters",
        code="tool_invalid",
    )
