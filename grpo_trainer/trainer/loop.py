"""The training loop. A round is the steps between two published versions: one, unless --sync-every says more."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

from grpo_trainer.bridge.interface import Bridge, SyncReport
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import OutOfMemory, PeerFailure, Refused, UserError
from grpo_trainer.logs import NEWS
from grpo_trainer.monitoring.checkpoints import Checkpoint, Progress
from grpo_trainer.ranks import team
from grpo_trainer.ranks.exhaustion import explaining_out_of_memory
from grpo_trainer.trainer.checkpoint import restore
from grpo_trainer.trainer.journal import Journal
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.metrics import evaluation_metrics, rollout_metrics, sync_metrics
from grpo_trainer.trainer.rollouts import Rollouts, registration
from grpo_trainer.trainer.stopping import Stopped, StopSignals
from grpo_trainer.wire.rollouts import Group

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, config: TrainConfig, bridge: Bridge, learner: Learner, rollouts: Rollouts, progress: Progress
    ) -> None:
        self._config = config
        self._bridge = bridge
        self._learner = learner
        self._rollouts = rollouts
        self._progress = progress
        self._journal = Journal(config, bridge, learner, progress)
        self._stop = StopSignals()
        self._mid_step = False
        """From a step's first write until it is on record. Nothing may stop or be saved meanwhile."""

    def resume(self, checkpoint: Checkpoint) -> None:
        self._bridge.before_step()
        self._bridge.before_write()
        team.everywhere(restore, self._learner, checkpoint)
        self._bridge.publish_as(checkpoint.progress.resumes_as)
        log.info("resumed from %s; the server holds its weights", checkpoint.folder, extra=NEWS)

    def run(self) -> None:
        config, progress = self._config, self._progress
        with closing(self._journal), self._saving_at_a_stop(), explaining_out_of_memory(config):
            self._begin()
            while progress.step < config.training_steps:
                first, last = progress.step + 1, min(progress.step + config.steps_per_publish, config.training_steps)
                self._round(first, last)
                if self._evaluation_is_due(first, last):
                    self._evaluate()
            self._rollouts.finish()

    def _round(self, first: int, last: int) -> None:
        """All of its batches come first, as the server may be paused from its first step to its publish."""
        asked = time.monotonic()
        batches = [self._rollouts.batch(step, self._bridge.check) for step in range(first, last + 1)]
        waited, self._progress.dropped_groups = time.monotonic() - asked, self._rollouts.dropped_groups()
        self._bridge.before_step()
        for step, groups in enumerate(batches, first):
            self._step(step, groups, publishes=step == last, waited=waited if step == first else 0.0)
            if step == last:  # Even an unchanged version gives the producers room.
                self._rollouts.end_round(step, self._bridge.version)
            if self._journal.checkpoint_is_due():
                with self._stop.held():
                    self._journal.save()

    def _step(self, step: int, groups: list[Group], publishes: bool, waited: float) -> None:
        bridge, sync = self._bridge, SyncReport()
        metrics = rollout_metrics(groups, bridge.version) | {"time/wait": waited}
        version = None if bridge.unpublished else bridge.version
        metrics |= team.everywhere(self._learner.learn, step, groups, version, team.LeadersCall(self._before_write))
        with self._stop.held():
            self._progress.advance(step, groups)
            try:
                sync = bridge.publish() if publishes else sync
            finally:  # A step that is saved must be on record, even if the server has gone.
                self._journal.record_step(metrics | sync_metrics(sync), groups)
                self._mid_step = False

    def _before_write(self) -> None:
        self._bridge.before_write()
        self._stop.hold()
        self._mid_step = True

    def _begin(self) -> None:
        progress, vocab_size = self._progress, self._bridge.model.config.get_text_config().vocab_size
        run = registration(self._config, progress, self._bridge.version, vocab_size)
        self._rollouts.register(run, progress.dropped_groups)
        # A run may have stopped between a step and its evaluation.
        if self._evaluation_is_due(progress.step, progress.step) and not self._journal.run_dir.has_evaluation(
            progress.step
        ):
            self._evaluate()
        self._journal.start_clock()

    def _evaluation_is_due(self, first: int, last: int) -> bool:
        """After these steps. Only at the end of a round does the server hold every step's work."""
        interval = self._config.eval_interval
        passed = interval and last // interval > (first - 1) // interval
        return bool(passed) or last in (0, self._config.training_steps)

    def _evaluate(self) -> None:
        began, results = time.monotonic(), self._rollouts.evaluate(self._bridge.check)
        self._journal.record_evaluation(evaluation_metrics(results) if results else None, time.monotonic() - began)

    @contextmanager
    def _saving_at_a_stop(self) -> Iterator[None]:
        """After a signal, the loss of a peer or running out of memory, what has been learned is sound."""
        with self._stop.handled():
            try:
                yield
            except (Stopped, UserError, Refused) as error:
                if team.current.broken or isinstance(error, Stopped | PeerFailure | Refused | OutOfMemory):
                    self._stop.hold()
                    self._save_if_whole()
                raise

    def _save_if_whole(self) -> None:
        if not self._mid_step and self._bridge.holds_weights():
            # Without the other ranks, only an adapter is still whole, since each rank holds all of it.
            with team.alone() if team.current.broken else nullcontext():
                self._journal.save()
