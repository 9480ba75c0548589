"""What a run leaves as it goes: its records, and its checkpoints."""

import logging
import time

from grpo_trainer.bridge.interface import Bridge
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.logs import NEWS
from grpo_trainer.monitoring.checkpoints import Progress
from grpo_trainer.monitoring.run_dir import Metrics, RunDirectory
from grpo_trainer.monitoring.wandb_log import WandbLog
from grpo_trainer.trainer.checkpoint import save_checkpoint
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.wire.rollouts import Group

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 1800.0


class Journal:
    def __init__(self, config: TrainConfig, bridge: Bridge, learner: Learner, progress: Progress) -> None:
        self._config, self._bridge, self._learner, self._progress = config, bridge, learner, progress
        self.run_dir = RunDirectory(config)
        self._wandb = WandbLog(config, progress.run_id)
        self._saved_step = progress.step
        self._saved_at = self._step_began = time.monotonic()

    def start_clock(self) -> None:
        self._step_began = time.monotonic()

    def record_step(self, metrics: Metrics, groups: list[Group]) -> None:
        began, self._step_began = self._step_began, time.monotonic()
        figures = {"time/step": self._step_began - began, "queue/dropped": self._progress.dropped_groups}
        self._record(metrics | figures, groups)

    def record_evaluation(self, metrics: Metrics | None, seconds: float) -> None:
        """Its time counts towards no step."""
        self._step_began += seconds
        if metrics:
            self._record(metrics, [])

    def checkpoint_is_due(self) -> bool:
        step, interval = self._progress.step, self._config.checkpoint_interval
        due = step % interval == 0 if interval else time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
        return due or step == self._config.training_steps

    def save(self) -> None:
        progress, bridge = self._progress, self._bridge
        if progress.step <= self._saved_step:
            return
        progress.weight_version = None if bridge.unpublished else bridge.version
        progress.resumes_as = bridge.version.number + bridge.unpublished  # Unpublished weights are the next version.
        self.run_dir.flush()
        with bridge.readable():
            save_checkpoint(self._learner, progress, folder := self.run_dir.checkpoint(progress.step))
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        self.run_dir.prune_checkpoints()
        log.info("saved %s", folder, extra=NEWS)

    def close(self) -> None:
        self._wandb.close()

    def _record(self, metrics: Metrics, groups: list[Group]) -> None:
        metrics = {"step": self._progress.step, "weight_version": self._bridge.version.number} | metrics
        self.run_dir.record_metrics(metrics)
        self.run_dir.record_sample(self._progress.step, groups)
        self._wandb.record(metrics, groups)
