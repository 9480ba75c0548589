"""The paired interval: against exact binomial sums, against its definition, and on simulated models."""

import math
from statistics import fmean

import mpmath
import numpy as np
import pytest

from grpo_trainer.runs.intervals import paired_interval
from grpo_trainer.runs.verdict import compare
from tests.support.comparisons import KINDS, coins, simulate


def right_or_wrong(won, lost, same):
    return [0] * won + [1] * lost + [0] * same, [1] * won + [0] * lost + [0] * same


def mcnemar_rejects(won, lost):
    """In whole numbers: so few losses have a chance under 1 in 40."""
    return 40 * sum(math.comb(won + lost, each) for each in range(lost + 1)) < 2 ** (won + lost)


def chance_of_at_most(won, count, share):
    share = mpmath.mpf(share)
    return float(sum(math.comb(count, each) * share**each * (1 - share) ** (count - each) for each in range(won + 1)))


@pytest.mark.parametrize("same", [0, 7, 5000])
def test_right_or_wrong_scores_get_the_finding_of_mcnemars_exact_test(same):
    for lost in (0, 1, 2, 5, 17, 120, 400):
        fewest = next(won for won in range(lost + 1, 2000) if mcnemar_rejects(won, lost))
        for won, finding, swapped in ((fewest - 1, "undecided", "undecided"), (fewest, "better", "worse")):
            before, after = right_or_wrong(won, lost, same)
            assert (compare(before, after).finding, compare(after, before).finding) == (finding, swapped), (won, lost)


@pytest.mark.parametrize(("won", "count"), [(0, 1), (1, 1), (0, 10), (3, 10), (10, 10), (540, 1319), (3, 5000)])
def test_with_every_problem_won_or_lost_the_interval_is_clopper_and_pearsons(won, count):
    low, high = ((end + 1) / 2 for end in paired_interval([1] * won + [-1] * (count - won)))
    assert (chance_of_at_most(won - 1, count, low) if won else 0.975 + low) == pytest.approx(0.975, abs=1e-4)
    assert (chance_of_at_most(won, count, high) if won < count else high - 0.975) == pytest.approx(0.025, abs=1e-4)


@pytest.mark.parametrize("count", [3, 40, 1200])
def test_the_ends_are_quantiles_of_the_mean_under_random_weights(count):
    rng = np.random.default_rng(count)
    differences = 5 * (rng.beta(0.5, 2, count) - rng.beta(2, 5, count))
    weights = rng.dirichlet(np.ones(count + 1), min(200_000, 10**7 // count))
    low, high = (np.quantile(weights @ [*differences, end], share) for end, share in ((-5, 0.025), (5, 0.975)))
    assert paired_interval(differences, 5) == pytest.approx((low, high), abs=0.02 * (high - low))


def test_equal_answers_do_not_prove_equal_models():
    reach = 1 - 0.025 ** (1 / 32)
    assert paired_interval([0] * 32) == pytest.approx((-reach, reach), abs=1e-5)


def cases(sizes, quick):
    return [
        pytest.param(kind, size, marks=() if kind is coins and size == quick else pytest.mark.slow)
        for kind in KINDS
        for size in sizes
    ]


@pytest.mark.parametrize(("kind", "size"), cases((8, 32, 200), quick=200))
def test_of_1000_pairs_of_equal_models_at_most_6_percent_are_said_to_differ(kind, size):
    assert fmean(each.finding != "undecided" for each in simulate(kind, size, gain=0)) <= 0.06


@pytest.mark.parametrize(("kind", "size"), cases((200,), quick=200))
def test_a_gain_of_015_on_200_problems_is_found_in_80_percent_and_lies_in_the_interval(kind, size):
    found = simulate(kind, size, gain=0.15)
    assert fmean(each.finding == "better" for each in found) >= 0.8
    assert fmean(each.interval_95[0] <= 0.15 <= each.interval_95[1] for each in found) >= 0.94
