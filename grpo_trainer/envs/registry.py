"""Finds the environment that --env names."""

import inspect

from grpo_trainer.envs.arithmetic import Arithmetic
from grpo_trainer.envs.base import Environment
from grpo_trainer.errors import UserError
from grpo_trainer.user_code import load_name

BUILT_IN: dict[str, type[Environment]] = {"arithmetic": Arithmetic}


def load_environment(name: str) -> Environment:
    found = BUILT_IN.get(name) or load_name(name, "--env", BUILT_IN)
    if not (inspect.isclass(found) and issubclass(found, Environment)):
        raise UserError(f"{name} is no subclass of grpo_trainer.envs.Environment; check --env.")
    if inspect.isabstract(found):
        raise UserError(f"{name} is incomplete; define {' and '.join(sorted(found.__abstractmethods__))} in it.")
    return found()
