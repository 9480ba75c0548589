"""Simulated pairs of models, each of which answers the same problems."""

import numpy as np

from grpo_trainer.runs.verdict import compare


def coins(rng, size, gain):
    """The hardest case: the answers are independent, and half of them differ."""
    return rng.random(size) < 0.5 - gain / 2, rng.random(size) < 0.5 + gain / 2


def of_mixed_difficulty(rng, size, gain, samples=1):
    """Most problems are nearly always or nearly never solved. The better model makes up a part of what is missing."""
    chances = rng.beta(0.5, 0.5, size)
    return [rng.binomial(samples, each) / samples for each in (chances, chances + 2 * gain * (1 - chances))]


def eight_samples(rng, size, gain):
    return of_mixed_difficulty(rng, size, gain, samples=8)


def nearly_the_same(rng, size, gain):
    """Greedy answers of two close checkpoints: without a gain, one problem in 25 differs."""
    changes = rng.choice([1, -1, 0], size, p=[0.02 + gain, 0.02, 0.96 - gain])
    before = np.where(changes == 0, rng.random(size) < 0.6, changes == -1)
    return before, before + changes


def seldom_right(rng, size, gain):
    return rng.random(size) < 0.03, rng.random(size) < 0.03 + gain


def partial_credit(rng, size, gain):
    """Skewed scores between 0 and 1, with the means 0.2 and 0.2 + gain."""
    return rng.beta(0.4, 1.6, size), rng.beta(0.4 + 2 * gain, 1.6 - 2 * gain, size)


def equal_on_average(rng, size, gain):
    """Two different models with one mean: many small wins pay for a rare, whole loss. It misleads a t-test."""
    return np.full(size, 0.6), np.where(rng.random(size) < 0.05, 0, (0.6 + gain) / 0.95)


KINDS = (coins, of_mixed_difficulty, eight_samples, nearly_the_same, seldom_right, partial_credit, equal_on_average)


def simulate(kind, size, gain, count=1000):
    rng = np.random.default_rng([KINDS.index(kind), size])
    return [compare(*(np.asarray(each, float).tolist() for each in kind(rng, size, gain))) for _ in range(count)]
