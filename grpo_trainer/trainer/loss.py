"""The loss that the flags ask for: an objective, with its corrections and its extra terms."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo_trainer.config.training import ObjectiveOptions
from grpo_trainer.errors import UserError
from grpo_trainer.trainer.objective import OBJECTIVES, Clip, Objective, importance_weights, kl_estimate
from grpo_trainer.trainer.samples import Sample
from grpo_trainer.user_code import keyword_caller, load_function

ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "mask", "clip")


@dataclass(frozen=True)
class Tokens:
    """The trained tokens of some samples, one after another. Every tensor has the shape [token]."""

    lengths: list[int]
    logprobs: Tensor
    entropy: Tensor
    advantages: Tensor
    first_logprobs: Tensor
    """The trainer's own, before its first update on this batch."""
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None


class Loss:
    def __init__(self, options: ObjectiveOptions) -> None:
        self.options = options
        self.objective = _with_flags(_named(options.objective), options)
        self._function = keyword_caller(self.objective.loss, ARGUMENTS, options.objective)
        self._needs_advantage = options.objective in OBJECTIVES and not (options.kl_coef or options.entropy_coef)

    def learns_from(self, sample: Sample) -> bool:
        return bool(sample.advantages.any()) or not self._needs_advantage

    def token_weights(self, samples: list[Sample]) -> list[float]:
        """For each of a whole step's samples, what its tokens' losses are multiplied by."""
        if self.objective.aggregation == "token":
            return [1 / max(sum(len(each.positions) for each in samples), 1)] * len(samples)
        by_length = self.objective.aggregation == "sequence"
        return [1 / (len(samples) * (len(each.positions) if by_length else each.max_tokens)) for each in samples]

    def per_token(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether it was clipped."""
        cap = self.objective.importance_cap
        losses, clipped = self._surrogate(tokens, tokens.sampler_logprobs if cap is None else tokens.first_logprobs)
        if cap is not None:
            losses = losses * importance_weights(tokens.first_logprobs, tokens.sampler_logprobs, cap)
        if tokens.reference_logprobs is not None:
            losses = losses + self.options.kl_coef * kl_estimate(tokens.logprobs, tokens.reference_logprobs)
        if self.options.entropy_coef:
            losses = losses - self.options.entropy_coef * tokens.entropy
        return losses, clipped & (tokens.advantages != 0)

    def _surrogate(self, tokens: Tokens, old_logprobs: Tensor) -> tuple[Tensor, Tensor]:
        flat = tokens.logprobs, old_logprobs, tokens.advantages, torch.ones_like(old_logprobs, dtype=torch.bool)
        *_, mask = padded = [pad_sequence(list(each.split(tokens.lengths)), batch_first=True) for each in flat]
        result = self._function(*padded, self.objective.clip)
        losses, clipped = result if isinstance(result, tuple) else (result, torch.zeros_like(mask))
        if not (isinstance(losses, Tensor) and losses.shape == mask.shape and losses.requires_grad):
            raise UserError(
                f"{self.options.objective} must return each token's loss: "
                "a tensor that has the shape of logprobs, and depends on them.",
                code="objective_invalid",
            )
        return losses[mask], clipped.expand_as(mask)[mask].bool()


def _named(name: str) -> Objective:
    return OBJECTIVES.get(name) or Objective(load_function(name, "--objective", OBJECTIVES))


def _with_flags(usual: Objective, options: ObjectiveOptions) -> Objective:
    low = options.clip_eps or usual.clip.low
    high = options.clip_eps_high or (low if usual.clip.low == usual.clip.high else usual.clip.high)
    scale = options.advantage_scale
    return dataclasses.replace(
        usual,
        clip=Clip(low, high, options.dual_clip),
        aggregation=options.loss_aggregation or usual.aggregation,
        scaled_advantages=usual.scaled_advantages if scale is None else scale == "std",
        importance_cap=options.importance_cap or usual.importance_cap,
    )
