"""Supervised fine-tuning: the likelihood of the assistant's tokens in demonstrations. docs/sft.md is the manual."""

import numpy as np
from torch import Tensor

from grpo_trainer.algorithms.algorithm import Algorithm, PolicyLoss, Tokens
from grpo_trainer.config.training import AlgorithmOptions
from grpo_trainer.wire.episodes import Episode, Floats, Group


class CrossEntropy(PolicyLoss):
    """The trained tokens' negative log-probs, averaged as --loss-aggregation says. There is no ratio, and no clip."""

    def __call__(self, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        return -(tokens.logprobs * tokens.arrays["weights"]).sum(), {}


class Supervised(Algorithm):
    """Imitates every episode."""

    def __init__(self, options: AlgorithmOptions, seq_len: int) -> None:
        super().__init__(options, seq_len)
        self.loss = CrossEntropy(options)

    def advantages(self, group: Group, groups: list[Group]) -> dict[Episode, Floats]:
        """1 for each trained token, whatever the reward."""
        return {episode: np.ones(episode.trained_tokens) for episode in group.episodes}
