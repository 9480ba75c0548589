"""Divides a step's samples between the ranks."""

from itertools import accumulate

from grpo_trainer.trainer.packing import Pack
from grpo_trainer.trainer.samples import Sample


def share_of(samples: list[Sample], rank: int, size: int) -> list[Sample]:
    """About equal numbers of tokens to compute. Common beginnings stay together, as they are computed once."""
    if size == 1:
        return samples
    ordered = sorted(samples, key=lambda each: each.tokens)
    costs = [
        len(Pack(samples=ordered[max(at - 1, 0) : at]).new_tokens(each)) + len(each.positions)
        for at, each in enumerate(ordered)
    ]
    middles = [end - cost / 2 for end, cost in zip(accumulate(costs), costs, strict=True)]
    total = sum(costs)
    return [each for each, middle in zip(ordered, middles, strict=True) if int(middle * size / total) == rank]
