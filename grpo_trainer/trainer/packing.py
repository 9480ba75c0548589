"""Packs sequences into one row without padding. What they begin with in common, such as a prompt, is there once.

The row is a prefix tree in depth-first order, so token j is in the past of token i exactly if j <= i < ends[j].
"""

from dataclasses import dataclass, field

import numpy as np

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

    def new_tokens(self, sample: Sample) -> list[int]:
        """Those that adding it would append. Its last token predicts nothing, and is left out."""
        inputs = sample.tokens[:-1]
        last = self.samples[-1].tokens[:-1] if self.samples else []
        width = min(len(inputs), len(last))
        return inputs[int(np.cumprod(np.equal(inputs[:width], last[:width])).sum()) :]

    def add(self, sample: Sample) -> None:
        new, length = self.new_tokens(sample), len(sample.tokens) - 1
        self._path[length - len(new) :] = range(len(self.tokens), len(self.tokens) + len(new))
        self.samples.append(sample)
        self.tokens += new
        self.positions += range(length - len(new), length)
        self.ends += [0] * len(new)
        for at in self._path:
            self.ends[at] = len(self.tokens)
        self.predictors += [self._path[position - 1] for position in sample.positions]


def packs_of(samples: list[Sample], max_tokens: int) -> list[Pack]:
    """Each pack is within the budget, or else holds one sample."""
    packs: list[Pack] = []
    for sample in sorted(samples, key=lambda each: each.tokens[:-1]):  # Common beginnings become neighbours.
        if not packs or len(packs[-1].tokens) + len(packs[-1].new_tokens(sample)) > max_tokens:
            packs.append(Pack())
        packs[-1].add(sample)
    return packs
