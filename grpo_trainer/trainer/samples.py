"""From groups to the sequences that are trained on."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.trainer.objective import group_advantages
from grpo_trainer.wire.generation import MIN_TEMPERATURE
from grpo_trainer.wire.rollouts import Group
from grpo_trainer.wire.weights import WeightVersion

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class Sample:
    """One sequence, which ends with a trained token. The last three arrays have an entry for each trained token."""

    def __init__(
        self,
        tokens: Sequence[int] | Ints,
        temperature: float,
        version: WeightVersion | None,
        max_tokens: int,
        positions: Sequence[int] | Ints,
        sampler_logprobs: Sequence[float] | Floats,
        advantages: Sequence[float] | Floats,
    ) -> None:
        self.tokens: Ints = np.asarray(tokens, np.int64)
        self.temperature = temperature
        self.version = version
        self.max_tokens = max_tokens
        """How long its answer could have been."""
        self.positions: Ints = np.asarray(positions, np.int64)
        self.sampler_logprobs: Floats = np.asarray(sampler_logprobs, np.float64)
        """NaN where the environment sent none."""
        self.advantages: Floats = np.asarray(advantages, np.float64)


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
        positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        advantages = _array_at(group.advantages, row, positions, default=relative.get(row, 1.0))
        if group.override(row, "set_advantage_to_zero"):
            advantages[:] = 0.0
        # At a ratio of 1 and an advantage of 1, the objective's gradient is that of plain cross-entropy.
        supervised = row not in relative
        logprobs = _array_at(None if supervised else group.inference_logprobs, row, positions, default=math.nan)
        logprobs[logprobs > 0] = math.nan
        temperature = 1.0 if supervised else max(group.temperature(row, config.temperature), MIN_TEMPERATURE)
        tokens = np.fromiter(group.tokens[row], np.int64, count=spans[-1].stop)
        samples.append(Sample(tokens, temperature, group.weight_version, max_tokens, positions, logprobs, advantages))
    return samples


def _array_at(rows: list[list[float]] | None, row: int, positions: Ints, default: float) -> Floats:
    """Read an optional per-token field. Validation has seen to it that a row is missing, empty or whole."""
    if not (rows and row < len(rows) and rows[row]):
        return np.full(len(positions), default, np.float64)
    return np.fromiter(rows[row], np.float64, count=len(rows[row]))[positions]
