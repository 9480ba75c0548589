"""The objectives, as pure functions. docs/objectives.md gives the formulas.

Tensors have the axes [sequence, token], and are padded with zeros where `mask` is false.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
"""Bounded before the exponential, which would otherwise overflow and turn a clipped token's gradient into NaN."""


@dataclass(frozen=True)
class Clip:
    """The bounds of the ratio: [1 - low, 1 + high], and where the advantage is negative, at most `dual`.

    For DPPO, `low` and `high` bound the change of a probability instead.
    """

    low: float = 0.2
    high: float = 0.2
    dual: float | None = None


def ppo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: Clip) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate (arXiv 1707.06347). Returns each token's loss, and whether it was clipped."""
    return _pessimistic(_exp(logprobs - old_logprobs), advantages, clip)


def gspo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> tuple[Tensor, Tensor]:
    """GSPO (arXiv 2507.18071): the ratio is the whole sequence's.

    Each token carries its own gradient, so advantages may differ by token.
    """
    mean = (logprobs - old_logprobs).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)
    return _pessimistic(_exp(mean.detach() + (logprobs - logprobs.detach())), advantages, clip)


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: Clip) -> tuple[Tensor, Tensor]:
    """CISPO (arXiv 2506.13585): the clip bounds a token's weight, and never takes its gradient away."""
    ratio = _exp(logprobs.detach() - old_logprobs)
    weight = ratio.clamp(1 - clip.low, 1 + clip.high)
    if clip.dual is not None:
        weight = torch.where(advantages < 0, weight.clamp(max=clip.dual), weight)
    return -weight * advantages * logprobs, weight != ratio


def dppo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: Clip) -> tuple[Tensor, Tensor]:
    """DPPO (arXiv 2602.04879): a token is masked once its probability, not its ratio, has moved too far its way."""
    ratio, moved = _exp(logprobs - old_logprobs), logprobs.detach().exp() - old_logprobs.exp()
    masked = torch.where(advantages > 0, moved > clip.high, moved < -clip.low)
    if clip.dual is not None:
        masked |= (advantages < 0) & (ratio > clip.dual)
    return -(ratio * advantages).masked_fill(masked, 0), masked


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling. It is by token, since over a long completion tiny gaps would reach any cap."""
    return _exp(old_logprobs - sampler_logprobs).clamp(max=cap)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of the KL divergence from the reference model, for each token."""
    log_ratio = (reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _pessimistic(ratio: Tensor, advantages: Tensor, clip: Clip) -> tuple[Tensor, Tensor]:
    plain = ratio * advantages
    gain = torch.minimum(plain, ratio.clamp(1 - clip.low, 1 + clip.high) * advantages)
    if clip.dual is not None:
        gain = torch.where(advantages < 0, torch.maximum(gain, clip.dual * advantages), gain)
    return -gain, gain != plain


@dataclass(frozen=True)
class Objective:
    """A surrogate loss, with the settings that its paper gives it. Flags override them."""

    loss: Callable[..., Any] = ppo
    clip: Clip = Clip()
    aggregation: Literal["token", "sequence", "constant"] = "token"
    scaled_advantages: bool = True
    importance_cap: float | None = None
    """Where set, `old_logprobs` are the trainer's own, and the sampler's enter through a weight of at most this."""


OBJECTIVES = {
    "token_grpo": Objective(),
    "grpo": Objective(aggregation="sequence"),
    "dr_grpo": Objective(aggregation="constant", scaled_advantages=False),
    "dapo": Objective(clip=Clip(0.2, 0.28)),
    # Numerical noise between sampler and trainer exceeds so narrow a clip, so the ratio is to the trainer's own.
    "gspo": Objective(gspo, Clip(3e-4, 4e-4), "sequence", importance_cap=2.0),
    "cispo": Objective(cispo, Clip(1.0, 4.0)),
    "dppo": Objective(dppo),
}
