"""Packs sequences into one row without padding. What they begin with in common, such as a prompt, is there once.

The row is a prefix tree in depth-first order, so token j is in the past of token i exactly if j <= i < ends[j].
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from grpo_trainer.trainer.samples import Ints, Sample


def _no_ints() -> Ints:
    return np.empty(0, np.int64)


@dataclass(eq=False)
class Pack:
    samples: list[Sample] = field(default_factory=list)
    tokens: Ints = field(default_factory=_no_ints)
    positions: Ints = field(default_factory=_no_ints)
    """Of each token, within its own sequence."""
    ends: Ints = field(default_factory=_no_ints)
    predictors: Ints = field(default_factory=_no_ints)
    """For each trained token of each sample, where the token before it lies."""

    def repeated(self, values: list[float]) -> np.ndarray:
        """From a value for each sample, to one for each trained token."""
        return np.repeat(values, [len(sample.positions) for sample in self.samples])


def packs_of(samples: list[Sample], max_tokens: int) -> list[Pack]:
    """Each pack is within the budget, or else holds one sample."""
    rows: list[list[tuple[Sample, int]]] = []
    width = 0
    for sample, shared in _in_tree_order(samples):
        if not rows or width + len(_inputs(sample)) - shared > max_tokens:
            rows.append([])
            width = shared = 0
        rows[-1].append((sample, shared))
        width += len(_inputs(sample)) - shared
    return [_laid_out(row) for row in rows]


def share_of(samples: list[Sample], rank: int, size: int) -> list[Sample]:
    """One rank's part of a step: an equal number of tokens to compute, as nearly as whole samples allow."""
    ordered = _in_tree_order(samples)
    costs = np.array([len(sample.tokens) - shared for sample, shared in ordered])
    middles = (costs.cumsum() - costs / 2) * size / max(costs.sum(), 1)
    return [sample for (sample, _), middle in zip(ordered, middles, strict=True) if int(middle) == rank]


def _in_tree_order(samples: list[Sample]) -> list[tuple[Sample, int]]:
    """Each with the number of tokens that it shares with the one before it."""
    # Big-endian bytes sort as the ids do, so common beginnings become neighbours.
    ordered = sorted(samples, key=lambda each: _inputs(each).astype(">i8").tobytes())
    shared = [_common_length(*map(_inputs, pair)) for pair in pairwise(ordered)]
    return list(zip(ordered, [0, *shared], strict=False))


def _laid_out(row: list[tuple[Sample, int]]) -> Pack:
    tokens = np.concatenate([_inputs(sample)[shared:] for sample, shared in row])
    positions, ends, predictors = np.empty_like(tokens), np.empty_like(tokens), []
    path, width = _no_ints(), 0  # The path is where each of a sample's tokens lies.
    for sample, shared in row:
        new = np.arange(width, width + len(_inputs(sample)) - shared)
        path, width = np.concatenate([path[:shared], new]), width + len(new)
        positions[new] = np.arange(shared, len(path))
        ends[path] = width
        predictors.append(path[sample.positions - 1])
    return Pack([sample for sample, _ in row], tokens, positions, ends, np.concatenate(predictors))


def _inputs(sample: Sample) -> Ints:
    """Its last token predicts nothing, and is left out."""
    return sample.tokens[:-1]


def _common_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
