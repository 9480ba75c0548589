"""The statistics of an evaluation: 95% intervals, and pass@k."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

TAIL = 0.025
"""The chance that an interval leaves the truth beyond one of its ends."""
_LEVELS = 1000
"""Of more distinct differences than this, each is rounded to so many steps of the bound, to keep the work bounded."""
_HALVINGS = 24
_LOG_STEP = 0.05
_FREQUENCIES = np.exp(np.arange(-17, 17, _LOG_STEP))[:, None]
_CERTAIN_DEVIATIONS = 7
"""By Cantelli's inequality, under 2% of any distribution lies this far to one side of its mean."""


def paired_interval(differences: Sequence[float], bound: float = 1.0) -> tuple[float, float]:
    """The 95% interval for the mean of per-problem differences, each of which could be from -bound to bound.

    It is Gaffke's (https://arxiv.org/abs/1905.06208), which needs no normal distribution and no large sample. For
    right-or-wrong scores, it leaves out 0 exactly when McNemar's exact test rejects at 5%.
    """
    scaled = np.asarray(differences, np.float64) / bound
    if len(np.unique(scaled)) > _LEVELS:
        scaled = np.round(scaled * _LEVELS) / _LEVELS
    return bound * _lower_end(scaled), -bound * _lower_end(-scaled)


def _lower_end(differences: NDArray[np.float64]) -> float:
    """A quantile of their mean under uniformly random weights, once a problem that went as badly as can be is added."""
    values, counts = np.unique(np.append(differences, -1.0), return_counts=True)
    low, high = -1.0, 1.0
    for _ in range(_HALVINGS):  # The first tries 0 itself, so the sign of the end is exact.
        middle = (low + high) / 2
        low, high = (middle, high) if _is_seldom_negative(values - middle, counts) else (low, middle)
    return (low + high) / 2


def _is_seldom_negative(factors: NDArray[np.float64], counts: NDArray[np.intp]) -> bool:
    """True if a sum of exponential variables, `counts` of them times each factor, is negative with under TAIL's chance.

    Random weights are such variables over their sum. The chance is Imhof's integral, over the logarithm of frequency.
    """
    if factors.max() <= 0:
        return False
    factors = factors / math.sqrt(counts @ factors**2)
    if abs(deviations := float(counts @ factors)) > _CERTAIN_DEVIATIONS:
        return deviations > 0
    slopes = _FREQUENCIES * factors
    integrand = np.sin(np.arctan(slopes) @ counts) * np.exp(-np.log1p(slopes**2) @ counts / 2)
    return bool(0.5 - integrand.sum() * _LOG_STEP / math.pi < TAIL)


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """`count` is of problems, not answers: the answers to one problem are no independent trials."""
    spread = NormalDist().inv_cdf(1 - TAIL) ** 2 / count
    centre, reach = share + spread / 2, math.sqrt(spread * (share * (1 - share) + spread / 4))
    return max((centre - reach) / (1 + spread), 0.0), min((centre + reach) / (1 + spread), 1.0)


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of the answers, drawn without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def tries_up_to(samples: int) -> list[int]:
    """The values of k for which pass@k is given: the powers of two, and all the samples."""
    return sorted({samples} | {2**power for power in range(samples.bit_length())})
