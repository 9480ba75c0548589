"""The learner's step, for the benchmarks that time it or what follows it."""

from contextlib import nullcontext

from grpo_trainer.algorithms.choice import make_algorithm
from grpo_trainer.bridge.trainer.bridge import Bridge
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.stats import PassStats
from grpo_trainer.wire.atropos import PostedGroup, to_group


def learn(
    learner: Learner, config: TrainConfig, step: int, posted: list[PostedGroup], bridge: Bridge | None = None
) -> PassStats:
    """One step on these groups, as the trainer's loop makes it. With a bridge, the step is published."""
    algorithm = make_algorithm(config.learning, config.seq_len)
    stats = learner.forward_backward(algorithm.prepare(list(map(to_group, posted)), learner), algorithm.loss, step)
    if stats.skipped:
        raise SystemExit(f"A step was skipped ({stats.skipped}), so its time means nothing.")
    with bridge.updating() if bridge else nullcontext():
        learner.optimizer_step()
    return stats
