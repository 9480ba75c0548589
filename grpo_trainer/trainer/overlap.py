"""Computes the gradient of a step's finished groups while its slow ones are still sampled.

At staleness 0 the weights stand still meanwhile, and a group's advantages are its own. All that a step's groups have
in common is the divisor of their tokens' weights. So each part's gradient is added undivided, and the sum is divided.
"""

import time

import torch

from grpo_trainer.algorithms.algorithm import Algorithm
from grpo_trainer.algorithms.objectives import OBJECTIVES
from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.model.model import Model
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.sources import QueueSource
from grpo_trainer.trainer.stats import PassStats
from grpo_trainer.trainer.training import Training
from grpo_trainer.wire.episodes import Group, Sample

SEPARABLE_ADVANTAGES = ("group", "leave_one_out")
"""Those that look at no other group. A user's function might, or might count its calls."""


class HeadStart:
    """A step's gradient, added up from parts of its batch."""

    def __init__(self, algorithm: Algorithm, learner: Learner, step: int) -> None:
        self._algorithm, self._learner, self._step = algorithm, learner, step
        self._groups: set[Group] = set()
        self._parts: list[tuple[list[Sample], PassStats, int]] = []
        learner.optimizer.zero_grad()
        self._drops = learner.optimizer.drops
        self.samples: list[Sample] = []
        self.stats = PassStats()
        """These two are the whole batch's, once it is complete."""

    def add(self, groups: list[Group]) -> None:
        """Add the gradient of some groups."""
        samples, divisor = self._algorithm.prepare(groups, self._learner), self._algorithm.divisor(groups)
        stats = self._learner.add_gradient(samples, self._algorithm.loss, self._step, divisor)
        self._parts.append((samples, stats, divisor))
        self._groups.update(groups)

    def complete(self, batch: list[Group]) -> bool:
        """Add the rest of the batch, and make the gradient ready for the optimizer. False if it must begin again."""
        if not self._groups <= set(batch):
            return False
        overlapped_seconds = sum(stats.seconds for _, stats, _ in self._parts)
        self.add([group for group in batch if group not in self._groups])
        if not self.is_intact:
            return False
        began, whole = time.monotonic(), max(self._algorithm.divisor(batch), 1)
        total = self.stats = PassStats(lr=self._parts[0][1].lr, overlapped_seconds=overlapped_seconds)
        for samples, stats, divisor in self._parts:
            for sample in samples:
                sample.arrays["weights"] *= divisor / whole  # For any further update on this batch.
            stats.loss *= divisor / whole
            total.add(stats)
            total.tokens, total.seconds = total.tokens + stats.tokens, total.seconds + stats.seconds
            self.samples += samples
        total.idle = self._algorithm.loss.why_idle(self.samples)
        self._learner.finish_gradient(total, whole)
        total.seconds += time.monotonic() - began
        return True

    @property
    def is_intact(self) -> bool:
        """False once running out of memory has cost the sum its earlier parts."""
        return self._learner.optimizer.drops == self._drops


def work_while_sampling(training: Training, step: int) -> HeadStart | None:
    """Until the step's batch is complete, work on the groups that arrive for it. None if there was no such work."""
    config, source, algorithm, learner, bridge, _ = training
    if not (isinstance(source, QueueSource) and may_overlap(config, learner.model)) or bridge.competes_with_servers():
        return None
    head_start = None
    for groups in source.previews(step):
        head_start = head_start or HeadStart(algorithm, learner, step)
        head_start.add(groups)
        if not head_start.is_intact:
            return None
    return head_start


def may_overlap(config: TrainingOptions, model: Model) -> bool:
    """Whether the trainer is idle while the servers sample, and the parts of a batch would add up to its gradient."""
    bridge, learning = config.bridge, config.learning
    is_idle = config.max_staleness == 0 and bridge.steps_per_publish == 1 and not bridge.colocate
    is_separable = (
        learning.algorithm == "grpo" and learning.objective in OBJECTIVES and learning.advantage in SEPARABLE_ADVANTAGES
    )
    # Dropout's masks would depend on the parts, and in float16 an undivided gradient would overflow.
    is_exact = not (model.spec.lora and model.spec.lora.lora_dropout) and model.module.dtype != torch.float16
    return config.overlap and is_idle and is_separable and is_exact
