"""What grpo-run shows while it runs."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any, Literal

from grpo_trainer.config.roles import RunConfig
from grpo_trainer.monitoring.progress import progress_line
from grpo_trainer.monitoring.run_dir import RunDirectory
from grpo_trainer.monitoring.tail import Tail

RoleState = Literal["running", "stopping", "ended"]

_ENV_NEWS = ".*; graded by |.*: prompts from |waiting for the reward"
_TRAINER_NEWS = "chose |saved |resumed |the trainer may need |waiting for (a batch|grpo-serve)"
_WORTH_SHOWING = re.compile(rf"[\d:]+ (grpo-\w+: warning: |grpo-env: ({_ENV_NEWS})|grpo-train: ({_TRAINER_NEWS}))")


class Console:
    def __init__(self, config: RunConfig, roles: Mapping[str, Any], run_dir: RunDirectory) -> None:
        self._config = config
        self._run_dir = run_dir
        self._tails = [Tail(run_dir.path / "logs" / f"{role}.log") for role in roles]

    def rewind(self) -> None:
        """Call before `show`, and whenever metrics.jsonl has been cut back."""
        self._metrics = Tail(self._run_dir.metrics_path)

    def show(self, states: Mapping[str, RoleState], restarts: Mapping[str, int]) -> bool:
        """Returns whether a step or an evaluation has been recorded since the last call."""
        for line in filter(_WORTH_SHOWING.match, [line for tail in self._tails for line in tail.new_lines()]):
            print(line, file=sys.stderr)
        lines = self._metrics.new_lines()
        for line in lines:
            print(progress_line(json.loads(line), self._config.training_steps), flush=True)
        return bool(lines)

    def close(self) -> None:
        pass
