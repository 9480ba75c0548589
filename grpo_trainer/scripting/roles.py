"""Starts every role but the trainer, for a script that is the trainer itself."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from grpo_trainer.base.adapter_files import require_model_or_adapter
from grpo_trainer.base.processes import Child, stop
from grpo_trainer.config.files import INPUTS
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import UserError
from grpo_trainer.launcher.main import arrange
from grpo_trainer.launcher.role_configs import extra_sources, role_variables
from grpo_trainer.runs.directory import RunDirectory
from grpo_trainer.runs.roles import failure, kind, start_role
from grpo_trainer.runs.starts import record_start
from grpo_trainer.scripting.call import read_keywords

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Roles:
    """The running servers, rollout API and environments."""

    config: TrainConfig
    """The trainer's, with the addresses of these roles."""
    _children: dict[str, Child]

    def check(self) -> None:
        """Raise the error of a role that has failed."""
        for role, child in self._children.items():
            if code := child.exit_code():
                raise failure(role, code, child)


@contextmanager
def start_roles(model: str | os.PathLike[str], **flags: Any) -> Iterator[Roles]:
    """Start what grpo-run starts, but for the trainer, and stop it all at the block's end. Nothing is restarted.

    The keywords are those of `grpo_trainer.train`.
    """
    config, _, inputs = read_keywords({"model_name": model} | flags)
    if config.plan or config.dry_run or config.trainer_gpus:
        cause = "start_roles() takes no plan, dry_run or trainer_gpus"
        raise UserError(cause, "the trainer takes the GPUs that vllm_gpu leaves", code="flags_conflict")
    if config.bridge.steps_per_publish > 1 or config.learning.updates_per_batch > 1:
        log.warning("your loop has to carry out --sync-every and --updates-per-batch itself, as docs/own-loop.md says")
    require_model_or_adapter(config.model_name)
    directory = RunDirectory(config)
    children: dict[str, Child] = {}
    with directory.claimed("run") as checkpoint:
        inputs.write(directory.path.absolute() / INPUTS)
        config, layout, _, configs = arrange(config)
        record_start("grpo-run", config, checkpoint, extra_sources(config, configs))
        trainer, variables = configs.pop("train"), role_variables(config, layout)
        try:
            for role, own in configs.items():
                waits = ["--awaits-trainer"] if checkpoint and kind(role) == "serve" else []
                children[role] = start_role(role, own, directory.path / "logs", variables.get(kind(role)), waits)
            yield Roles(trainer, children)
        finally:
            stop(children.values())
