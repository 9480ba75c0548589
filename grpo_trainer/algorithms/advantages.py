"""From a group's rewards to its episodes' advantages. To add a rule, write a function and enter it in ADVANTAGES.

A function asks by name for any of `ARGUMENTS`. It returns an item for each episode: a number, or a sequence with a
number for each of the episode's trained tokens.
"""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grpo_trainer.wire.episodes import Group

ARGUMENTS = ("rewards", "episodes", "groups", "scaled")
"""One group's rewards; its episodes; all of the step's groups; and whether --advantage-scale is std."""
STD_FLOOR = 1e-6


def group_advantages(rewards: Sequence[float], scaled: bool = True) -> list[float]:
    """GRPO's rule (arXiv 2402.03300): each reward less the group's mean, if `scaled` in standard deviations.

    A tied group gets exact zeros.
    """
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean, unit = statistics.fmean(rewards), statistics.pstdev(rewards) + STD_FLOOR if scaled else 1.0
    return [(reward - mean) / unit for reward in rewards]


def leave_one_out_advantages(rewards: Sequence[float]) -> list[float]:
    """RLOO (arXiv 2402.14740): each reward less the mean of the group's others, in units of reward."""
    factor = len(rewards) / max(len(rewards) - 1, 1)
    return [factor * centred for centred in group_advantages(rewards, scaled=False)]


def batch_advantages(rewards: Sequence[float], groups: Sequence[Group], scaled: bool = True) -> list[float]:
    """Each reward less the group's mean, if `scaled` in standard deviations of the whole step (arXiv 2508.08221).

    A lone episode has no group to be compared with, so its baseline is the step's mean (arXiv 2501.03262).
    """
    step = np.array([each.reward for group in groups for each in group.episodes if each.scored and not each.supervised])
    if step.min() == step.max():
        return [0.0] * len(rewards)
    centred = group_advantages(rewards, scaled=False) if len(rewards) > 1 else [rewards[0] - step.mean()]
    return list(np.divide(centred, step.std() + STD_FLOOR if scaled else 1.0))


ADVANTAGES: dict[str, Callable[..., Any]] = {
    "group": group_advantages,
    "leave_one_out": leave_one_out_advantages,
    "batch": batch_advantages,
}
"""The names that --advantage takes."""
