"""From groups to samples, and from samples to micro-batches."""

import math
from dataclasses import dataclass

from grpo_trainer.trainer.objective import group_advantages
from grpo_trainer.wire.rollouts import MASKED, Group
from grpo_trainer.wire.weights import WeightVersion


@dataclass(frozen=True)
class Sample:
    """One sequence. The last three lists have an entry for each trained token."""

    tokens: list[int]
    temperature: float
    version: WeightVersion | None
    positions: list[int]
    sampler_logprobs: list[float]
    """NaN where the environment sent none."""
    advantages: list[float]

    @property
    def teaches(self) -> bool:
        return any(self.advantages)


def samples_of(group: Group) -> list[Sample]:
    """Sequences without a trained token count towards their group's mean, and yield no sample."""
    samples = []
    for row, advantage in enumerate(group_advantages(group.scores)):
        positions = [position for position, mask in enumerate(group.masks[row]) if mask != MASKED]
        if not positions:
            continue
        advantages = [group.advantages[row][at] if group.advantages else advantage for at in positions]
        if group.override(row, "set_advantage_to_zero"):
            advantages = [0.0] * len(positions)
        sent = [group.inference_logprobs[row][at] if group.inference_logprobs else math.nan for at in positions]
        logprobs = [value if value <= 0 else math.nan for value in sent]
        tokens = group.tokens[row][: positions[-1] + 1]
        samples.append(Sample(tokens, group.temperature(row), group.weight_version, positions, logprobs, advantages))
    return samples


def micro_batches(samples: list[Sample], max_tokens: int) -> list[list[Sample]]:
    """Put samples of like length together, so that each batch, padding included, stays within the budget."""
    batches: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda each: len(each.tokens), reverse=True):
        if batches and (len(batches[-1]) + 1) * len(batches[-1][0].tokens) <= max_tokens:
            batches[-1].append(sample)
        else:
            batches.append([sample])
    return batches
