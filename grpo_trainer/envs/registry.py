"""Finds the environment that --env names."""

import importlib.util
import inspect
import sys
from pathlib import Path

from grpo_trainer.envs.arithmetic import Arithmetic
from grpo_trainer.envs.base import Environment
from grpo_trainer.errors import UserError

BUILT_IN: dict[str, type[Environment]] = {"arithmetic": Arithmetic}


def load_environment(name: str) -> Environment:
    if name in BUILT_IN:
        return BUILT_IN[name]()
    file, _, class_name = name.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"There is no environment '{name}'; give --env one of {', '.join(BUILT_IN)}, or FILE.py:CLASS.")
    found = getattr(_import_file(Path(file)), class_name, None)
    if not (inspect.isclass(found) and issubclass(found, Environment)):
        raise UserError(f"{file} has no subclass of grpo_trainer.envs.Environment named '{class_name}'; check --env.")
    if inspect.isabstract(found):
        raise UserError(f"{name} is incomplete; define {' and '.join(sorted(found.__abstractmethods__))} in it.")
    return found()


def _import_file(path: Path) -> object:
    if not path.is_file():
        raise UserError(f"There is no file {path}; check the path given to --env.")
    spec = importlib.util.spec_from_file_location(f"_grpo_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # As a script can, the file may import its neighbours.
    spec.loader.exec_module(module)
    return module
