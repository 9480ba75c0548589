"""The built-in training loop. examples/own_loop.py is its short form."""

from grpo_trainer.trainer.overlap import HeadStart, work_while_sampling
from grpo_trainer.trainer.training import Training
from grpo_trainer.wire.episodes import Group


def train_steps(training: Training) -> None:
    """Train to the last step. A round is the steps between two published versions: --sync-every of them."""
    config, source, _, _, bridge, run = training
    with run.saving_at_a_stop():
        run.evaluate_if_due()
        while (done := run.step) < config.training_steps:
            steps = range(done + 1, min(done + config.bridge.steps_per_publish, config.training_steps) + 1)
            head_start = work_while_sampling(training, steps[0])  # Only where a round is one step.
            # All of its batches come first, as the servers may be paused from its first step until its publish.
            batches = [source.next_batch(step) for step in steps]
            bridge.take_turn()
            for step, groups in zip(steps, batches, strict=True):
                train_step(training, step, groups, step == steps[-1], head_start)
                if step == steps[-1]:  # Even an unchanged version gives the environments room.
                    source.acknowledge(step, bridge.version)
                run.save_if_due()
            run.evaluate_if_due(since=done)
        run.finish()


def train_step(
    training: Training, step: int, groups: list[Group], publishes: bool, head_start: HeadStart | None = None
) -> None:
    """Learn from one batch, and put the step on record."""
    config, _, algorithm, learner, bridge, run = training
    if head_start and head_start.complete(groups):
        samples, passes = head_start.samples, [head_start.stats]
    else:
        samples = algorithm.prepare(groups, learner)
        passes = [learner.forward_backward(samples, algorithm.loss, step)]
    with run.uninterrupted():  # The weights are ahead of the record here, so Ctrl-C waits for the record.
        while not passes[-1].skipped:
            with bridge.updating(publish=False):
                learner.optimizer_step()
            if len(passes) == config.learning.updates_per_batch:
                break
            passes.append(learner.forward_backward(samples, algorithm.loss, step))
        try:
            if publishes:
                bridge.publish()
        finally:  # A step that is saved must be on record, even if the server has gone.
            run.record(step, groups, *passes)
