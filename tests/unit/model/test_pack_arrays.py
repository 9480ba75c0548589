"""The trainer's arrays, against the same things worked out one token at a time."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.algorithms.advantages import group_advantages
from grpo_trainer.model.packing import packs_of
from grpo_trainer.trainer.metrics import rollout_metrics
from grpo_trainer.wire.atropos import MASKED, PostedGroup, to_group, values_at
from grpo_trainer.wire.episodes import Sample
from grpo_trainer.wire.weights import WeightVersion
from tests.support.learning import config_of, samples_of


@st.composite
def groups(draw):
    """With several turns or none, masks that no array could hold, and optional rows that are empty or missing."""
    masks = draw(st.lists(st.lists(st.sampled_from([MASKED, MASKED, 1, 10**40]), min_size=1), min_size=1, max_size=4))

    def rows(values):
        return [draw(st.lists(values, min_size=len(mask), max_size=len(mask))) for mask in masks]

    def optional():
        kept = rows(st.sampled_from([-2.5, -0.1, 0.0, 1.0]))[: draw(st.integers(0, 6))]
        return [each if draw(st.integers(0, 3)) else [] for each in kept]

    return PostedGroup(
        rows(st.integers(0, 999)), masks, [draw(st.integers(0, 2)) for _ in masks], optional(), optional()
    )


def plain_positions(mask):
    return [at for at, value in enumerate(mask) if at > 0 and value != MASKED]


def plain_values(rows, row, positions, default):
    return [rows[row][at] if row < len(rows) and rows[row] else default for at in positions]


@given(groups())
def test_spans_cover_just_the_trained_positions(group):
    for row, mask in enumerate(group.masks):
        spans, positions = group.trained_spans(row), plain_positions(mask)
        assert [at for span in spans for at in span] == positions
        assert values_at(group.advantages, row, spans, 7.0) == plain_values(group.advantages, row, positions, 7.0)
    lengths, metrics = (
        [len(plain_positions(mask)) for mask in group.masks],
        rollout_metrics([to_group(group)], WeightVersion("a", 0)),
    )
    assert metrics["completion/length_mean"] == sum(lengths) / len(lengths)


@given(groups())
def test_samples_hold_the_plain_values(group):
    expected = []
    for row, advantage in enumerate(group_advantages(group.scores)):
        if positions := plain_positions(group.masks[row]):
            sent = plain_values(group.inference_logprobs, row, positions, 1.0)
            logprobs = [math.nan if value > 0 else value for value in sent]
            advantages = plain_values(group.advantages, row, positions, advantage)
            expected.append([group.tokens[row], positions, np.float32(logprobs), np.float32(advantages)])
    samples, _ = samples_of([group], config_of())
    found = [
        [each.tokens, each.positions, each.arrays["sampler_logprobs"], each.arrays["advantages"]] for each in samples
    ]
    np.testing.assert_equal([[array.tolist() for array in each] for each in found], expected)


def plain_pack(samples):
    """A node of the tree is a prefix, and depth-first order is their sorted order."""
    pasts = [tuple(each.tokens[:stop].tolist()) for each in samples for stop in range(1, len(each.tokens))]
    nodes = sorted(set(pasts))
    return {
        "tokens": [node[-1] for node in nodes],
        "positions": [len(node) - 1 for node in nodes],
        "ends": [at + sum(other[: len(node)] == node for other in nodes) for at, node in enumerate(nodes)],
        "predictors": [nodes.index(tuple(each.tokens[:at].tolist())) for each in samples for at in each.positions],
    }


@given(st.lists(st.lists(st.sampled_from([1, 255, 256]), min_size=2, max_size=8), max_size=15), st.integers(0, 30))
def test_packs_are_the_plain_trees_and_as_full_as_the_budget_allows(sequences, budget):
    samples = [Sample(each, range(len(each) - 1, 0, -2)[::-1]) for each in sequences]
    rows = []
    for sample in sorted(samples, key=lambda each: each.tokens[:-1].tolist()):
        if not rows or len(plain_pack([*rows[-1], sample])["tokens"]) > budget:
            rows.append([])
        rows[-1].append(sample)
    packs = packs_of(samples, budget)
    assert [pack.samples for pack in packs] == rows
    for pack in packs:
        expected = plain_pack(pack.samples)
        assert {name: getattr(pack, name).tolist() for name in expected} == expected
