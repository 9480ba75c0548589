"""Groups, episodes and samples, to Atropos's shape and back."""

import math

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.wire.atropos import read_post, to_group, to_posted
from grpo_trainer.wire.episodes import Episode, Group, Sample
from grpo_trainer.wire.posted_checks import malformed
from grpo_trainer.wire.weights import WeightVersion


@st.composite
def samples(draw):
    tokens = draw(st.lists(st.integers(0, 99), min_size=2, max_size=8))
    positions = sorted(draw(st.sets(st.integers(1, len(tokens) - 1), min_size=1)))
    logprobs = [draw(st.sampled_from([-2.5, 0.0, math.nan])) for _ in positions]
    return Sample(tokens, positions, {"sampler_logprobs": logprobs}, 0.7, WeightVersion("a", 3))


def plain(group):
    return [
        (
            episode.reward,
            [(each.tokens, each.positions, each.arrays, each.temperature, each.version) for each in episode.samples],
        )
        for episode in group.episodes
    ]


@given(
    st.lists(st.builds(Episode, st.lists(samples(), min_size=1, max_size=3), st.floats(-9, 9)), min_size=1, max_size=4)
)
def test_a_group_comes_back_from_the_wire_as_it_was(episodes):
    group = Group(episodes, {"temperature": 0.7})
    posted = read_post(msgspec.json.encode(to_posted(group))).group
    assert (malformed(posted), posted.size) == (None, len(episodes))
    np.testing.assert_equal(plain(to_group(posted)), plain(group))


def through_the_wire(group):
    posted = read_post(msgspec.json.encode(to_posted(group))).group
    assert malformed(posted) is None
    return to_group(posted)


@pytest.mark.parametrize("arrays", [{}, {"sampler_logprobs": []}])
def test_an_episode_that_failed_before_it_sampled_anything_comes_back_with_its_cause(arrays):
    [episode] = through_the_wire(Group([Episode([Sample([0], [], arrays)], failure="no tool")])).episodes
    assert (episode.failure, episode.trained_tokens, episode.samples[0].tokens.tolist()) == ("no tool", 0, [0])


def test_an_episodes_chat_is_posted_once_however_many_samples_it_has():
    chat, sample = [{"role": "user", "content": "a long chat"}], Sample([1, 2], [1], {"sampler_logprobs": [-1]})
    group = Group([Episode([sample] * 3, messages=chat)])
    assert msgspec.json.encode(to_posted(group)).count(b"a long chat") == 1
    assert through_the_wire(group).episodes[0].messages == chat


def test_a_samples_arrays_can_be_changed_in_place():
    sample = Sample([1, 2, 3], [1, 2]).with_arrays(weights=0.5)
    sample.arrays["weights"][1] *= 4
    assert sample.arrays["weights"].tolist() == [0.5, 2]


def test_an_array_must_have_an_entry_for_each_trained_token():
    with pytest.raises(ValueError, match="values has the shape"):
        Sample([1, 2, 3], [1, 2], {"values": [0.0] * 3})
