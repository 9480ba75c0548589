"""Loads what a flag names as FILE.py:NAME."""

import atexit
import gc
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_trainer.errors import UserError


def load_name(given: str, flag: str, built_in: Iterable[str]) -> Any:
    """`built_in` is what else the flag takes."""
    file, _, name = given.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(
            f"{flag} is '{given}'", f"give one of {', '.join(built_in)}, or FILE.py:NAME", code="flag_invalid"
        )
    if not hasattr(module := load_module(file, flag), name):
        raise UserError(f"{file} defines no '{name}'", f"check {flag}", code="user_code_invalid")
    return getattr(module, name)


def load_module(file: str, flag: str) -> ModuleType:
    """Run the Python file that a flag names."""
    if not (path := Path(file)).is_file():
        raise UserError(f"There is no file {path}", f"check the path given to {flag}", code="file_missing")
    spec = importlib.util.spec_from_file_location(f"_grpo_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # As a script can, the file may import its neighbours.
    atexit.register(gc.unfreeze)  # Else frozen imports would keep its open files from being flushed.
    spec.loader.exec_module(module)
    return module


def load_function(given: str, flag: str, built_in: Iterable[str]) -> Callable[..., Any]:
    """Load the function that FILE.py:FUNCTION names."""
    if not callable(function := load_name(given, flag, built_in)):
        raise UserError(f"{given} is no function", f"check {flag}", code="user_code_invalid")
    return function


def keyword_caller(function: Callable[..., Any], names: Sequence[str], label: str) -> Callable[..., Any]:
    """Takes a value for each of `names`, and passes on by name those that the function wants."""
    parameters = inspect.signature(function).parameters
    named = [each for each in parameters.values() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    if unknown := [each.name for each in named if each.name not in names and each.default is each.empty]:
        raise UserError(f"{label} asks for '{unknown[0]}'", f"it can have {', '.join(names)}", code="user_code_invalid")
    return lambda *values: function(**wanted_arguments(function, dict(zip(names, values, strict=True))))


def wanted_arguments(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the offered arguments that a function takes by name."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}
