"""From groups to samples, and from samples to micro-batches."""

import math
from dataclasses import dataclass

from grpo_trainer.trainer.objective import group_advantages
from grpo_trainer.wire.generation import MIN_TEMPERATURE
from grpo_trainer.wire.rollouts import Group, values_at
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


def samples_of(group: Group, default_temperature: float = 1.0) -> list[Sample]:
    """Sequences without a trained token count towards their group's mean, and yield no sample."""
    graded = [row for row in range(len(group.tokens)) if not group.is_supervised(row)]
    relative = dict(zip(graded, group_advantages([float(group.scores[row]) for row in graded]), strict=True))
    samples = []
    for row in range(len(group.tokens)):
        positions = group.trained_positions(row)
        if not positions:
            continue
        advantages = values_at(group.advantages, row, positions, default=relative.get(row, 1.0))
        if group.override(row, "set_advantage_to_zero"):
            advantages = [0.0] * len(positions)
        # At a ratio of 1 and an advantage of 1, the objective's gradient is that of plain cross-entropy.
        supervised = row not in relative
        sent = values_at(None if supervised else group.inference_logprobs, row, positions, default=math.nan)
        logprobs = [value if value <= 0 else math.nan for value in sent]
        temperature = 1.0 if supervised else max(group.temperature(row, default_temperature), MIN_TEMPERATURE)
        tokens = group.tokens[row][: positions[-1] + 1]
        samples.append(Sample(tokens, temperature, group.weight_version, positions, logprobs, advantages))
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
