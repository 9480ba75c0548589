"""On-policy distillation (arXiv 2306.13649, 2505.09388): the student samples, and a teacher judges each token."""

import dataclasses
import logging

import numpy as np
import torch
from torch import Tensor

from grpo_trainer.algorithms.algorithm import Algorithm, Annotator, PolicyLoss, Tokens
from grpo_trainer.config.training import AlgorithmOptions
from grpo_trainer.wire.episodes import Episode, Floats, Group, Sample

log = logging.getLogger(__name__)

ROUNDING = 1e-3
"""On equal float32 weights, a sampler's log-probs are within this of the trainer's."""


class DistillationLoss(PolicyLoss):
    """The policy's loss, which also reports the KL divergence from the student to the teacher."""

    def __call__(self, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """Where the sampler's log-prob is unknown, the trainer's own stands in for it, as it does in the ratio."""
        arrays = tokens.arrays
        sampled = torch.where(arrays["sampler_logprobs"].isnan(), arrays["old_logprobs"], arrays["sampler_logprobs"])
        log_ratio = (arrays["teacher_logprobs"] - sampled).nan_to_num()
        advantages = torch.where(arrays["advantages"].isnan(), log_ratio, arrays["advantages"])
        loss, metrics = super().__call__(dataclasses.replace(tokens, arrays=arrays | {"advantages": advantages}))
        return loss, metrics | {"distill/kl": -log_ratio}

    def needs_gradient(self, sample: Sample) -> bool:
        """Every sample, so that `distill/kl` is a mean over all of the step's tokens."""
        return True

    def why_idle(self, samples: list[Sample]) -> str | None:
        """`agrees` if the teacher finds every token as likely as the sampler did."""
        reason = super().why_idle(samples)
        return "agrees" if reason == "tied" else reason


class Distillation(Algorithm):
    """A token's advantage is the teacher's log-prob less the sampler's. Rewards have no part in it."""

    def __init__(self, options: AlgorithmOptions, seq_len: int) -> None:
        super().__init__(options, seq_len)
        self.loss = DistillationLoss(options)
        self._has_warned = False

    def prepare(self, groups: list[Group], learner: Annotator) -> list[Sample]:
        """Return the samples to train on. An advantage that is NaN waits for the loss to fill it."""
        for episode in (each for group in groups for each in group.episodes if not each.supervised):
            self._drop_given_advantages(episode)
        samples = super().prepare(groups, learner)
        # Adam scales any gradient to the size of its rate, and so would make a whole step out of rounding errors.
        if all((abs(sample.arrays["advantages"]) < ROUNDING).all() for sample in samples):
            return [sample.with_arrays(advantages=0.0) for sample in samples]
        return samples

    def annotate(self, samples: list[Sample], learner: Annotator) -> None:
        """Add `teacher_logprobs`, which are NaN for the tokens that the teacher cannot score."""
        super().annotate(samples, learner)
        for sample, logprobs in zip(samples, learner.teacher_logprobs(samples), strict=True):
            sample.arrays["teacher_logprobs"] = logprobs

    def advantages(self, group: Group, groups: list[Group]) -> dict[Episode, Floats]:
        """For each of the group's trained episodes, the advantage of each token. A demonstration's is 1."""
        return {
            episode: np.ones(episode.trained_tokens)
            if episode.supervised
            else np.concatenate([_log_ratio(sample) for sample in episode.samples if len(sample.positions)])
            for episode in filter(self._is_trained, group.episodes)
        }

    def _drop_given_advantages(self, episode: Episode) -> None:
        """They would override the teacher's. An episode without a reward always comes with zeros, which is no news."""
        given = [sample.arrays.pop("advantages") for sample in episode.samples if "advantages" in sample.arrays]
        if given and episode.scored and not self._has_warned:
            log.warning("an environment has sent advantages, which --algorithm distill replaces with the teacher's")
            self._has_warned = True


def _log_ratio(sample: Sample) -> Floats:
    """0 where the teacher has no log-prob, and NaN where the sampler has none."""
    teacher = sample.arrays["teacher_logprobs"]
    return np.where(np.isnan(teacher), 0.0, teacher - sample.arrays.get("sampler_logprobs", np.nan))
