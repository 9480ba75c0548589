"""Packs sequences into one row without padding. What they begin with in common, such as a prompt, is there once.

The row is a prefix tree in depth-first order, so token j is in the past of token i exactly if j <= i < ends[j].
"""

from dataclasses import dataclass, field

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


def packs_of(samples: list[Sample], max_tokens: int) -> list[Pack]:
    """Each pack is within the budget, or else holds one sample."""
    rows: list[list[tuple[Sample, int]]] = []
    previous, width = _no_ints(), 0
    # Big-endian bytes sort as the ids do, so common beginnings become neighbours.
    for sample in sorted(samples, key=lambda each: _inputs(each).astype(">i8").tobytes()):
        inputs = _inputs(sample)
        shared = _common_length(previous, inputs)
        if not rows or width + len(inputs) - shared > max_tokens:
            rows.append([])
            width = shared = 0
        rows[-1].append((sample, shared))
        previous, width = inputs, width + len(inputs) - shared
    return [_laid_out(row) for row in rows]


def _laid_out(row: list[tuple[Sample, int]]) -> Pack:
    """Each sample comes with the number of tokens that it shares with the one before it."""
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
