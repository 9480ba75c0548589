"""From groups to the sequences that are trained on."""

import math
from dataclasses import dataclass
from itertools import chain

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.trainer.objective import group_advantages
from grpo_trainer.wire.generation import MIN_TEMPERATURE
from grpo_trainer.wire.rollouts import Group, values_at
from grpo_trainer.wire.weights import WeightVersion


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence, which ends with a trained token. The last three lists have an entry for each trained token."""

    tokens: list[int]
    temperature: float
    version: WeightVersion | None
    max_tokens: int
    """How long its answer could have been."""
    positions: list[int]
    sampler_logprobs: list[float]
    """NaN where the environment sent none."""
    advantages: list[float]


def samples_of(group: Group, config: TrainConfig, scaled_advantages: bool = True) -> list[Sample]:
    """Sequences that are masked, or have no trained token, count towards their group's mean, and yield no sample."""
    graded = [row for row in range(len(group.tokens)) if not group.is_supervised(row)]
    rewards = [float(group.scores[row]) for row in graded]
    relative = dict(zip(graded, group_advantages(rewards, scaled_advantages), strict=True))
    stated = (group.generation_params or {}).get("max_tokens")
    max_tokens = stated if isinstance(stated, int) and 0 < stated < config.seq_len else config.seq_len
    samples = []
    for row in range(len(group.tokens)):
        spans = group.trained_spans(row)
        if not spans or (config.mask_truncated and group.is_cut_off(row)):
            continue
        positions = list(chain.from_iterable(spans))
        advantages = values_at(group.advantages, row, spans, default=relative.get(row, 1.0))
        if group.override(row, "set_advantage_to_zero"):
            advantages = [0.0] * len(positions)
        # At a ratio of 1 and an advantage of 1, the objective's gradient is that of plain cross-entropy.
        supervised = row not in relative
        logprobs = values_at(None if supervised else group.inference_logprobs, row, spans, default=math.nan)
        if max(logprobs) > 0:  # A row is there whole or not at all, so no NaN can hide a positive value.
            logprobs = [value if value <= 0 else math.nan for value in logprobs]
        temperature = 1.0 if supervised else max(group.temperature(row, config.temperature), MIN_TEMPERATURE)
        tokens = group.tokens[row][: positions[-1] + 1]
        samples.append(Sample(tokens, temperature, group.weight_version, max_tokens, positions, logprobs, advantages))
    return samples
