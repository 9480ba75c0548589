"""What the adapters share."""

import hashlib
from abc import abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import msgspec

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.base import Environment
from grpo_trainer.envs.rollout import Rollout
from grpo_trainer.errors import UserError

Settings = TypeVar("Settings", bound=msgspec.Struct)


class Adapter(Environment):
    """An environment that runs elsewhere, and gives its episodes their rewards."""

    def __init__(self, task_name: str, options: TaskOptions) -> None:
        if options.agents.has_agent or options.tools:
            raise UserError(
                f"--env {options.environment} plays its own turns",
                "leave out --agent, --agent-command and --tools",
                code="flags_conflict",
            )
        self.task_name, self._options = task_name, options

    @abstractmethod
    def open_rollout(self) -> AbstractAsyncContextManager[Rollout]:
        """Connect to the environment, for as long as episodes are played."""


def is_held_out(text: str, one_in: int) -> bool:
    """Whether a problem is kept from training, by its text alone. Stored runs rest on this, so it must not change."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()) % one_in == 0


def read_settings(kind: type[Settings], arguments: dict[str, Any], title: str) -> Settings:
    """--env-args, as an adapter's settings."""
    try:
        return msgspec.convert(arguments, kind)
    except msgspec.ValidationError as error:
        remedy = f"it takes {', '.join(kind.__struct_fields__)}"
        raise UserError(f"--env-args does not suit {title} ({error})", remedy, code="env_args_invalid") from None
