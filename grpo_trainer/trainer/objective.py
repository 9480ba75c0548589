"""GRPO as pure functions. docs/training.md gives the formulas."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

STD_FLOOR = 1e-6
MAX_LOG_RATIO = 20.0
"""Bounded before the exponential, which would otherwise overflow and turn a clipped token's gradient into NaN."""


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward's distance from its group's mean, in standard deviations. A tied group gets exact zeros."""
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.pstdev(rewards)
    return [(reward - mean) / (deviation + STD_FLOOR) for reward in rewards]


def clipped_loss(
    trainer_logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, clip_eps: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the clip cut off its gradient. Every tensor has the shape [token]."""
    ratio = (trainer_logprobs - sampler_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    plain = ratio * advantages
    clipped = ratio.clamp(1 - clip_eps, 1 + clip_eps) * advantages
    return -torch.minimum(plain, clipped), clipped < plain
