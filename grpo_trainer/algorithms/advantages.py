"""From a group's rewards to its episodes' advantages. To add a rule, write a function and enter it in ADVANTAGES.

A function asks by name for any of `ARGUMENTS`. It returns an item for each episode: a number, or a sequence with a
number for each of the episode's trained tokens.
"""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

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


ADVANTAGES: dict[str, Callable[..., Any]] = {"group": group_advantages}
"""The names that --advantage takes."""
