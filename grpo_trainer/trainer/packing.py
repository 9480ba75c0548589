"""Packs sequences into one row without padding. What they begin with in common, such as a prompt, is there once.

The row is a prefix tree in depth-first order, so token j is in the past of token i exactly if j <= i < ends[j].
"""

import math
from dataclasses import dataclass, field
from itertools import compress, count, pairwise
from operator import ne

from grpo_trainer.trainer.samples import Sample


@dataclass
class Pack:
    samples: list[Sample] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    """Of each token, within its own sequence."""
    ends: list[int] = field(default_factory=list)
    predictors: list[int] = field(default_factory=list)
    """For each trained token of each sample, where the token before it lies."""
    _path: list[int] = field(default_factory=list)
    """Where each token of the last sample lies."""
    _forks: list[int] = field(default_factory=list)
    """The positions at which that path jumps. Between them it is one stretch of the row."""

    def add(self, sample: Sample, max_tokens: float = math.inf) -> bool:
        """Unless the row would grow over `max_tokens`. A sample's last token predicts nothing, and is left out."""
        length = len(sample.tokens) - 1
        shared = min(
            _common_length(sample.tokens, self.samples[-1].tokens if self.samples else []), length, len(self._path)
        )
        end = len(self.tokens) + length - shared
        if end > max_tokens:
            return False
        self._path[shared:] = range(len(self.tokens), end)
        self._forks = [*(each for each in self._forks if each < shared), shared]
        self.samples.append(sample)
        self.tokens += sample.tokens[shared:length]
        self.positions += range(shared, length)
        for start, stop in pairwise([*self._forks, length]):
            if start < stop:
                self.ends[self._path[start] : self._path[stop - 1] + 1] = [end] * (stop - start)
        self.predictors += map([-1, *self._path].__getitem__, sample.positions)
        return True


def packs_of(samples: list[Sample], max_tokens: int) -> list[Pack]:
    """Each pack is within the budget, or else holds one sample."""
    packs: list[Pack] = []
    for sample in sorted(samples, key=lambda each: each.tokens[:-1]):  # Common beginnings become neighbours.
        if not (packs and packs[-1].add(sample, max_tokens)):
            packs.append(Pack())
            packs[-1].add(sample)
    return packs


def _common_length(first: list[int], second: list[int]) -> int:
    differing = compress(count(), map(ne, first, second))
    return next(differing, min(len(first), len(second)))
