"""PPO with a critic (arXiv 1707.06347): advantages by GAE, and the critic's loss. docs/ppo.md gives the formulas.

The policy's loss is the usual one. The value head, which the learner keeps, is in trainer/critic.py.
"""

from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from grpo_trainer.algorithms.advantages import STD_FLOOR
from grpo_trainer.algorithms.algorithm import Algorithm, Annotator
from grpo_trainer.errors import UserError
from grpo_trainer.wire.episodes import Episode, Floats, Group, Sample


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Generalised advantage estimation (arXiv 1506.02438) over one episode. Nothing is earned after its end."""
    errors = rewards + gamma * np.append(values[1:], 0.0) - values
    backwards = accumulate(errors[::-1].tolist(), lambda later, error: error + gamma * lam * later)
    return np.fromiter(backwards, np.float64, count=len(errors))[::-1]


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Each token's half squared error, or that of the value held within `clip` of the old one, if that is larger.

    Also returns whether it was.
    """
    plain = (values - returns) ** 2
    held = (values.clamp(old_values - clip, old_values + clip) - returns) ** 2
    return torch.where(held > plain, held, plain) / 2, held > plain


def token_rewards(episode: Episode, total: float) -> Floats:
    """A reward for each trained token. What the turns have not earned of the `total` comes at the last."""
    by_sample = [each.arrays.get("turn_rewards", np.zeros(len(each.positions))) for each in episode.samples]
    rewards = np.concatenate(by_sample, dtype=np.float64)
    rewards[-1] += total - rewards.sum()
    return rewards


class CriticAnnotator(Annotator, Protocol):
    """What PPO needs of a learner."""

    def values(self, samples: list[Sample]) -> list[Floats]:
        """For each trained token, the critic's estimate of the return, before that token is sampled."""


class PPO(Algorithm):
    """Its samples also have `old_values`, and the `returns` and `value_weights` that the critic learns from."""

    def prepare(self, groups: list[Group], learner: CriticAnnotator) -> list[Sample]:  # type: ignore[override]
        """Estimate the whole step's advantages at once, since they are normalised over it."""
        episodes = [episode for group in groups for episode in group.episodes]
        graded = [episode for episode in episodes if episode.scored and not episode.supervised]
        if not np.isfinite(rewards := [episode.reward for episode in graded]).all():
            raise UserError(f"A step has the rewards {rewards!r:.200}", "give finite ones", code="reward_invalid")
        for episode in filter(self._is_trained, episodes):  # For those that have no reward, these stand.
            _store(episode, estimated_advantages=float(episode.supervised), old_values=0, returns=0, value_weights=0)
        if trained := list(filter(self._is_trained, graded)):
            self._estimate(trained, min(rewards), learner)
        return super().prepare(groups, learner)

    def advantages(self, group: Group, groups: list[Group]) -> dict[Episode, Floats]:
        """Those that `prepare` has estimated."""
        return {
            episode: _joined(episode, "estimated_advantages") for episode in filter(self._is_trained, group.episodes)
        }

    def _estimate(self, episodes: list[Episode], worst_reward: float, learner: CriticAnnotator) -> None:
        samples = [sample for episode in episodes for sample in episode.samples if len(sample.positions)]
        for sample, values in zip(samples, learner.values(samples), strict=True):
            sample.arrays["old_values"] = values
        tokens, by_episode = sum(episode.trained_tokens for episode in episodes), []
        # A failed episode has its group's worst reward, which in a group of one would make failing pay.
        totals = [worst_reward if episode.has_failed else episode.reward for episode in episodes]
        for episode, total in zip(episodes, totals, strict=True):
            rewards, values = token_rewards(episode, total), _joined(episode, "old_values")
            by_episode.append(gae(rewards, values, self._options.gae_gamma, self._options.gae_lambda))
            _store(episode, returns=by_episode[-1] + values, value_weights=1 / tokens)
        if self.loss.objective.scaled_advantages:
            # With nothing to prefer, only the critic's error is left, which normalising would bring to full size.
            is_tied = len(set(totals)) == 1 and self._options.gae_gamma == 1
            by_episode = _normalised(by_episode, is_tied)
        for episode, advantages in zip(episodes, by_episode, strict=True):
            _store(episode, estimated_advantages=advantages)


def _normalised(by_episode: list[Floats], is_tied: bool) -> list[Floats]:
    """To mean 0 and std 1 over all tokens. A tie gives exact zeros, though a mean may be off by a rounding."""
    together = np.concatenate(by_episode)
    if is_tied or np.ptp(together) == 0:
        return [np.zeros_like(each) for each in by_episode]
    mean, unit = together.mean(), together.std() + STD_FLOOR
    return [(each - mean) / unit for each in by_episode]


def _joined(episode: Episode, name: str) -> Floats:
    """An array over all of the episode's trained tokens: its samples count as one sequence of actions."""
    return np.concatenate([each.arrays[name] for each in episode.samples if len(each.positions)], dtype=np.float64)


def _store(episode: Episode, **arrays: Floats | float) -> None:
    """The reverse of `_joined`. A number stands for that value at every token."""
    ends = np.cumsum([len(sample.positions) for sample in episode.samples])
    for name, values in arrays.items():
        parts = np.split(np.full(ends[-1], values, np.float32), ends[:-1])
        for sample, part in zip(episode.samples, parts, strict=True):
            sample.arrays[name] = part
