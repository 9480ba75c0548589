"""The training loop."""

import logging
import time
from contextlib import closing

from grpo_trainer.bridge.interface import Bridge, SyncReport
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import PeerFailure, Refused
from grpo_trainer.monitoring.checkpoints import Checkpoint, Progress
from grpo_trainer.monitoring.run_dir import Metrics, RunDirectory
from grpo_trainer.monitoring.wandb_log import WandbLog
from grpo_trainer.ranks import team
from grpo_trainer.trainer.checkpoint import restore, save_checkpoint
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.metrics import evaluation_metrics, rollout_metrics, sync_metrics
from grpo_trainer.trainer.rollouts import Rollouts, registration
from grpo_trainer.trainer.stopping import Stopped, StopSignals
from grpo_trainer.wire.rollouts import Group
from grpo_trainer.wire.weights import WeightVersion

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 1800.0


class Trainer:
    def __init__(
        self, config: TrainConfig, bridge: Bridge, learner: Learner, rollouts: Rollouts, progress: Progress
    ) -> None:
        self._config = config
        self._bridge = bridge
        self._learner = learner
        self._rollouts = rollouts
        self._progress = progress
        self._run_dir = RunDirectory(config)
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._stop = StopSignals()
        self._mid_step = False
        self._clock = time.monotonic()

    def resume(self, checkpoint: Checkpoint) -> None:
        self._bridge.before_step()
        self._bridge.before_write()
        team.everywhere(restore, self._learner, checkpoint)
        self._bridge.publish_as(checkpoint.progress.resumes_as)
        log.info("resumed from %s; the server holds its weights", checkpoint.folder)

    def run(self) -> None:
        self._wandb = WandbLog(self._config, self._progress.run_id)
        with closing(self._wandb), self._stop.handled():
            try:
                self._train()
            except (Stopped, PeerFailure, Refused):  # What has been learned is sound, so it need not be lost.
                self._stop.hold()
                if not self._mid_step and self._bridge.holds_weights():
                    self._save()
                raise

    def _train(self) -> None:
        config, progress, rollouts = self._config, self._progress, self._rollouts
        vocab_size = self._bridge.model.config.get_text_config().vocab_size
        rollouts.register(registration(config, progress, self._bridge.version, vocab_size), progress.dropped_groups)
        if self._evaluation_is_due(progress.step, progress.step) and not self._run_dir.has_evaluation(progress.step):
            self._evaluate()
        self._clock = time.monotonic()
        while progress.step < config.training_steps:
            first, last = progress.step + 1, min(progress.step + config.steps_per_publish, config.training_steps)
            # All of a round's batches come first: the server may be paused from its first step to its publish.
            asked = time.monotonic()
            batches = [rollouts.batch(step, self._bridge.check) for step in range(first, last + 1)]
            waited, progress.dropped_groups = time.monotonic() - asked, rollouts.dropped_groups()
            self._bridge.before_step()
            for step, groups in enumerate(batches, first):
                self._step(step, groups, publishes=step == last, waited=waited if step == first else 0.0)
            if self._evaluation_is_due(first, last):
                self._evaluate()
        rollouts.finish()

    def _step(self, step: int, groups: list[Group], publishes: bool, waited: float) -> None:
        metrics = rollout_metrics(groups, self._bridge.version)
        before_write = team.LeadersCall(self._before_write)
        metrics |= team.everywhere(self._learner.learn, step, groups, self._version_held, before_write)
        self._stop.hold()
        self._progress.advance(step, groups)
        sync = SyncReport()
        try:
            sync = self._bridge.publish() if publishes else sync
        finally:  # A step that is saved must be on record, even if the server has gone.
            previous, self._clock = self._clock, time.monotonic()
            metrics |= {
                "time/wait": waited,
                "time/step": self._clock - previous,
                "queue/dropped": self._progress.dropped_groups,
            }
            self._record(metrics | sync_metrics(sync), groups)
            self._mid_step = False
        self._stop.release()
        if publishes:  # Even an unchanged version gives the producers room.
            self._rollouts.end_round(step, self._bridge.version)
        if self._checkpoint_is_due(step):
            self._stop.hold()
            self._save()
            self._stop.release()

    def _before_write(self) -> None:
        self._bridge.before_write()
        self._stop.hold()
        self._mid_step = True

    def _checkpoint_is_due(self, step: int) -> bool:
        interval = self._config.checkpoint_interval
        due = step % interval == 0 if interval else time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
        return due or step == self._config.training_steps

    def _evaluation_is_due(self, first: int, last: int) -> bool:
        """At the end of a round, where the server holds every step's work."""
        interval = self._config.eval_interval
        passed = interval and last // interval > (first - 1) // interval
        return bool(passed) or last in (0, self._config.training_steps)

    def _evaluate(self) -> None:
        started = time.monotonic()
        if results := self._rollouts.evaluate(self._bridge.check):
            self._record(evaluation_metrics(results), [])
        self._clock += time.monotonic() - started

    def _save(self) -> None:
        progress, held = self._progress, self._version_held
        if progress.step > self._saved_step:
            progress.weight_version, progress.resumes_as = held, (held or self._bridge.version.next()).number
            self._run_dir.flush()
            with self._bridge.readable():
                save_checkpoint(self._learner, progress, folder := self._run_dir.checkpoint(progress.step))
            self._saved_step, self._saved_at = progress.step, time.monotonic()
            self._run_dir.prune_checkpoints()
            log.info("saved %s", folder)

    def _record(self, metrics: Metrics, groups: list[Group]) -> None:
        metrics = {"step": self._progress.step, "weight_version": self._bridge.version.number} | metrics
        self._run_dir.record_metrics(metrics)
        self._run_dir.record_sample(self._progress.step, groups)
        self._wandb.record(metrics, groups)

    @property
    def _version_held(self) -> WeightVersion | None:
        return None if self._bridge.unpublished else self._bridge.version
