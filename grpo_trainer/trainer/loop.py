"""The training loop."""

import logging
import math
import time

from grpo_trainer.bridge.interface import Bridge, SyncReport
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.monitoring.run_dir import Metrics, RunDirectory
from grpo_trainer.trainer import report
from grpo_trainer.trainer.checkpoint import save_checkpoint
from grpo_trainer.trainer.gradients import accumulate_gradients
from grpo_trainer.trainer.optimizer import Optimizer
from grpo_trainer.trainer.rollouts import Rollouts, registration
from grpo_trainer.trainer.samples import samples_of
from grpo_trainer.wire.rollouts import Group
from grpo_trainer.wire.weights import WeightVersion

log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, config: TrainConfig, bridge: Bridge, rollouts: Rollouts, run_dir: RunDirectory) -> None:
        self._config = config
        self._bridge = bridge
        self._rollouts = rollouts
        self._run_dir = run_dir
        self._optimizer = Optimizer([each for each in bridge.model.parameters() if each.requires_grad], config.lr)
        self._warned: set[str] = set()

    def run(self) -> None:
        config, last = self._config, self._config.training_steps
        vocab_size = self._bridge.model.config.get_text_config().vocab_size
        self._rollouts.register(registration(config, self._bridge.version, vocab_size))
        self._evaluate(step=0)
        clock = time.monotonic()
        for first in range(1, last + 1, config.steps_per_publish):
            steps = range(first, min(first + config.steps_per_publish, last + 1))
            # All of a round's batches come first: the server may be paused from its first step to its publish.
            batches = [self._rollouts.batch(step) for step in steps]
            self._bridge.before_step()
            for step, groups in zip(steps, batches, strict=True):
                metrics = report.rollout_metrics(groups, self._bridge.version) | self._learn(groups)
                metrics |= report.sync_metrics(self._publish(step) if step == steps[-1] else SyncReport())
                if step == last or (config.checkpoint_interval and step % config.checkpoint_interval == 0):
                    self._save(step)
                metrics["queue/dropped"] = self._rollouts.dropped_groups()
                previous, clock = clock, time.monotonic()
                self._record(step, metrics | {"time/step": clock - previous})
                self._run_dir.record_sample(step, groups)
        self._evaluate(step=last)
        self._rollouts.finish()

    def _learn(self, groups: list[Group]) -> Metrics:
        config = self._config
        samples = [sample for group in groups for sample in samples_of(group, config.temperature)]
        max_tokens = config.batch_size * config.seq_len
        stats = accumulate_gradients(self._bridge.model, samples, max_tokens, config.clip_eps, self._version_held)
        for warning in report.warnings(stats) - self._warned:
            log.warning("%s", warning)
            self._warned.add(warning)

        norm = self._optimizer.clip_gradient(config.max_grad_norm)
        if not any(sample.teaches for sample in samples):
            skipped = "tied" if samples else "empty"
        elif not math.isfinite(norm):
            skipped = "not_finite"
        else:
            skipped = None
            self._bridge.before_write()
            self._optimizer.step()
        self._optimizer.zero_grad()
        return report.pass_metrics(stats) | {"train/grad_norm": norm, "train/skipped": skipped}

    def _publish(self, step: int) -> SyncReport:
        sync = self._bridge.publish()
        self._rollouts.end_round(step, self._bridge.version)  # Even an unchanged version gives the producers room.
        return sync

    def _evaluate(self, step: int) -> None:
        if results := self._rollouts.evaluate():
            self._record(step, report.evaluation_metrics(results))

    def _save(self, step: int) -> None:
        model, base = self._bridge.model, self._config.model_name
        folder = self._run_dir.checkpoint(step, self._config.uses_lora)
        log.info("saved %s", save_checkpoint(model, base, folder, step, self._version_held))

    def _record(self, step: int, metrics: Metrics) -> None:
        self._run_dir.record_metrics({"step": step, "weight_version": self._bridge.version.number} | metrics)

    @property
    def _version_held(self) -> WeightVersion | None:
        return None if self._bridge.unpublished else self._bridge.version
