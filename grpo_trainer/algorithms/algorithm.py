"""A step's three stages: annotate the samples without a gradient, give them advantages, and compute the loss."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo_trainer.algorithms import advantages
from grpo_trainer.algorithms.objectives import OBJECTIVES, Clip, Objective, importance_weights, kl_estimate
from grpo_trainer.base.user_code import keyword_caller, load_function, wanted_arguments
from grpo_trainer.config.training import AlgorithmOptions
from grpo_trainer.errors import UserError
from grpo_trainer.wire.episodes import Episode, Floats, Group, Sample

OBJECTIVE_ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "mask", "clip")


@dataclass(frozen=True)
class Tokens:
    """The trained tokens of a micro-batch's samples, one after another. Every tensor has the shape [token].

    Packing reorders the samples, and may split a group over several micro-batches.
    """

    lengths: list[int]
    """How many of them each sample has."""
    logprobs: Tensor
    entropy: Tensor
    arrays: dict[str, Tensor]
    """The samples' arrays. `old_logprobs` are the trainer's own, from before its first update on this batch."""


class Loss(ABC):
    """What a learner minimises. Subclass it for a loss that is no policy gradient."""

    needs_entropy_gradient = True
    """A loss that has no entropy term may set this False, which saves some work."""

    @abstractmethod
    def __call__(self, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """This micro-batch's part of the step's loss, and metrics with a value for each token.

        A metric is recorded as its mean over the tokens that the loss has seen. If its name ends in `_share`, the
        mean is over all of the step's tokens.
        """

    def needs_gradient(self, sample: Sample) -> bool:
        """False for a sample that would add nothing, and so is spared its backward pass."""
        return True

    def why_idle(self, samples: list[Sample]) -> str | None:
        """Why these samples teach nothing, if so. With a gradient of zero, the optimizer then makes no step."""
        return None if samples else "empty"


class PolicyLoss(Loss):
    """The loss that the flags ask for: an objective, with its corrections and its extra terms."""

    def __init__(self, options: AlgorithmOptions) -> None:
        self.options, name = options, options.objective
        named = OBJECTIVES.get(name) or Objective(load_function(name, "--objective", OBJECTIVES))
        self.objective = _with_flags(named, options)
        self.needs_entropy_gradient = bool(options.entropy_coef)
        self._surrogate = keyword_caller(self.objective.loss, OBJECTIVE_ARGUMENTS, name)
        self._needs_advantage = name in OBJECTIVES and not (options.kl_coef or options.entropy_coef)

    def __reduce__(self) -> tuple[Any, ...]:
        """Each rank loads a user's file for itself."""
        return type(self), (self.options,)

    def __call__(self, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """Weigh and add up the tokens' losses. docs/objectives.md gives the formula."""
        arrays, cap = tokens.arrays, self.objective.importance_cap
        old = arrays["old_logprobs"]
        sampled = torch.where(arrays["sampler_logprobs"].isnan(), old, arrays["sampler_logprobs"])
        losses, metrics = self._objective(tokens, sampled if cap is None else old)
        if cap is not None:
            losses = losses * importance_weights(old, sampled, cap)
        if self.options.kl_coef:
            metrics["policy/kl"] = kl_estimate(tokens.logprobs, arrays["reference_logprobs"])
            losses = losses + self.options.kl_coef * metrics["policy/kl"]
        if self.options.entropy_coef:
            losses = losses - self.options.entropy_coef * tokens.entropy
        return (losses * arrays["weights"]).sum(), metrics

    def needs_gradient(self, sample: Sample) -> bool:
        """A tie teaches nothing, unless the loss has a term that does without an advantage."""
        return bool(sample.arrays["advantages"].any()) or not self._needs_advantage

    def why_idle(self, samples: list[Sample]) -> str | None:
        """`tied` if no token has an advantage."""
        has_advantage = any(sample.arrays["advantages"].any() for sample in samples)
        return super().why_idle(samples) or (None if has_advantage else "tied")

    def _objective(self, tokens: Tokens, old_logprobs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        advantage = tokens.arrays["advantages"]
        flat = tokens.logprobs, old_logprobs, advantage, torch.ones_like(old_logprobs, dtype=torch.bool)
        *_, mask = padded = [pad_sequence(list(tensor.split(tokens.lengths)), batch_first=True) for tensor in flat]
        result = self._surrogate(*padded, self.objective.clip)
        losses, *extras = result if isinstance(result, tuple) else (result,)
        if not (isinstance(losses, Tensor) and losses.shape == mask.shape and losses.requires_grad):
            raise UserError(
                f"{self.options.objective} must return each token's loss: "
                "a tensor that has the shape of logprobs, and depends on them.",
                code="objective_invalid",
            )
        metrics: dict[str, Tensor] = {}
        for extra in extras:
            if isinstance(extra, dict):
                metrics |= {
                    name: torch.as_tensor(values, device=mask.device).expand_as(mask)[mask]
                    for name, values in extra.items()
                }
            else:
                metrics["policy/clipped_share"] = extra.expand_as(mask)[mask].bool() & (advantage != 0)
        return losses[mask], metrics


class Annotator(Protocol):
    """What an algorithm needs of a learner."""

    def reference_logprobs(self, samples: list[Sample]) -> list[Floats]:
        """Each sample's log-probs under the model that the run began with."""

    def teacher_logprobs(self, samples: list[Sample]) -> list[Floats]:
        """Each sample's log-probs under --teacher."""


class Algorithm:
    """Turns a step's groups into samples that are ready for its `loss`."""

    def __init__(self, options: AlgorithmOptions, seq_len: int) -> None:
        self.loss = PolicyLoss(options)
        self._options, self._seq_len, name = options, seq_len, options.advantage
        function = advantages.ADVANTAGES.get(name) or load_function(name, "--advantage", advantages.ADVANTAGES)
        self._advantage = keyword_caller(function, advantages.ARGUMENTS, name)
        if options.advantage_scale and not wanted_arguments(function, {"scaled": True}):
            cause = f"--advantage-scale would have no effect on {name}"
            raise UserError(cause, "leave it out, or give the function the argument 'scaled'", code="flags_conflict")

    def prepare(self, groups: list[Group], learner: Annotator) -> list[Sample]:
        """Annotate the groups' samples, and return those to train on, with their advantages and weights.

        An episode that is masked, or has no trained token, counts in its group's baseline and yields no sample.
        """
        trained = [(group, episode) for group in groups for episode in group.episodes if self._is_trained(episode)]
        self.annotate(
            [sample for _, episode in trained for sample in episode.samples if len(sample.positions)], learner
        )
        divisor = self.divisor(groups)
        weights = {episode: 1 / (divisor * self._length(group, episode)) for group, episode in trained}

        samples = []
        for group in groups:  # One at a time, so that the step's advantages are never held twice.
            by_episode = self.advantages(group, groups)
            for episode in filter(self._is_trained, group.episodes):
                ends = np.cumsum([len(sample.positions) for sample in episode.samples])
                for sample, values in zip(episode.samples, np.split(by_episode[episode], ends[:-1]), strict=True):
                    if len(sample.positions):  # Per-token advantages from the environment override the computed ones.
                        given = sample.arrays.get("advantages", values)
                        samples.append(sample.with_arrays(advantages=given, weights=weights[episode]))
        return samples

    def annotate(self, samples: list[Sample], learner: Annotator) -> None:
        """Add the arrays that need a model but no gradient."""
        if self._options.kl_coef:
            for sample, logprobs in zip(samples, learner.reference_logprobs(samples), strict=True):
                sample.arrays["reference_logprobs"] = logprobs

    def advantages(self, group: Group, groups: list[Group]) -> dict[Episode, Floats]:
        """For each of the group's episodes, the advantage of each trained token. A demonstration's is 1."""
        found = {episode: np.full(episode.trained_tokens, float(episode.supervised)) for episode in group.episodes}
        if graded := [episode for episode in group.episodes if episode.scored and not episode.supervised]:
            rewards = [episode.reward for episode in graded]
            if not np.isfinite(rewards).all():
                raise UserError(f"A group has the rewards {rewards}", "give finite ones", code="reward_invalid")
            result = self._advantage(rewards, graded, groups, self.loss.objective.scaled_advantages)
            try:
                if isinstance(result, Mapping | Set):  # Its keys, in any order, would be taken for the advantages.
                    raise TypeError
                for episode, values in zip(graded, result, strict=True):
                    found[episode][:] = np.asarray_chkfinite(values, np.float64)
            except (TypeError, ValueError):
                raise UserError(
                    f"{self._options.advantage} returned {result!r:.80} for {len(graded)} episodes",
                    "return a list with a finite number for each episode, or with one for each of its trained tokens",
                    code="advantage_invalid",
                ) from None
        return found

    def divisor(self, groups: list[Group]) -> int:
        """What every token's weight is divided by: the whole step's tokens or episodes, and never a micro-batch's."""
        lengths = [each.trained_tokens for group in groups for each in group.episodes if self._is_trained(each)]
        return sum(lengths) if self.loss.objective.aggregation == "token" else len(lengths)

    def _length(self, group: Group, episode: Episode) -> int:
        """What an episode's own tokens are divided by, too."""
        if (aggregation := self.loss.objective.aggregation) == "constant":
            most = group.sampling.get("max_tokens")
            return most if isinstance(most, int) and 0 < most < self._seq_len else self._seq_len
        return episode.trained_tokens if aggregation == "sequence" else 1

    def _is_trained(self, episode: Episode) -> bool:
        return episode.trained_tokens > 0 and not (self._options.mask_truncated and episode.is_cut_off)


def _with_flags(usual: Objective, options: AlgorithmOptions) -> Objective:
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
