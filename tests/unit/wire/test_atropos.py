"""A group whose text is kept, against one that is decoded and encoded again."""

import json
import math
import random
from collections import Counter

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.rollout_api.queue import GroupQueue
from grpo_trainer.wire.atropos import PostedGroup, read_post, read_posts, to_group
from grpo_trainer.wire.limits import LARGEST_NUMBER
from grpo_trainer.wire.posted_checks import malformed
from tests.support.fuzz import GROUP, mutated_bytes
from tests.support.groups import posted, registration, take

EVERY_FIELD = GROUP | {"unknown": {"tokens": [[9]]}}
ODDLY_WRITTEN = [
    b'{"tokens": [[-5]], "masks": [[1]], "scores": [1], "tokens": [[5]]}',
    b'{"tokens": [[5]], "masks": [[1]], "scores": [1], "t\\u006fkens": [[-5]]}',
    b'{"tokens": [[5]], "masks": [[1]], "scores": [1], "advantages": [[1e300]], "advantages": null}',
    b'{"tokens": [[5.0, "6"]], "masks": [[1e0, 1]], "scores": ["1"], "advantages": "null"}',
    b' {"tokens"\n:\t[ [5] ] , "masks": [[-0]], "scores": [true], "\xff": 1} ',
]


def outcome(read):
    try:
        return read()
    except (msgspec.MsgspecError, UnicodeError) as error:
        return type(error), str(error)


@pytest.mark.parametrize("listed", [False, True])
def test_a_trainer_reads_just_the_group_that_was_checked_and_errors_are_the_plain_ones(listed):
    def plain(body):
        found = msgspec.json.decode(body, type=list[PostedGroup] if listed else PostedGroup, strict=False)
        return [msgspec.json.encode(each) for each in (found if listed else [found])]

    def forwarded(body):
        stored = [post.encode() for post in (read_posts(body) if listed else [read_post(body)])]
        assert all(json.loads(each).keys() == set(PostedGroup.__struct_fields__) for each in stored)
        return [msgspec.json.encode(msgspec.json.decode(each, type=PostedGroup)) for each in stored]

    rng, kinds = random.Random(0), Counter()
    for body in ODDLY_WRITTEN + [mutated_bytes(EVERY_FIELD, rng) for _ in range(3000)]:
        if b'"nan"' in body or b'"-inf"' in body:  # The checks refuse these, as they could not be stored.
            continue
        body = b"[%s, %s]" % (json.dumps(GROUP).encode(), body) if listed else body
        expected = outcome(lambda: plain(body))  # noqa: B023
        assert outcome(lambda: forwarded(body)) == expected, body  # noqa: B023
        kinds[type(expected)] += 1
    assert kinds[list] > 300 and kinds[tuple] > 300


def test_numbers_keep_their_text_through_the_queue_and_replay_and_a_client_cannot_claim_replay(store):
    queue, text = GroupQueue(store, QueueOptions(replay_fraction=0.5)), b"[[1, -5E-1], [1, -0.250]]"
    body = b'{"tokens": [[1, 2], [1, 3]], "masks": [[1, 1], [1, 1]], "scores": [0, 1], "inference_logprobs": %s, %s}'
    posts = [read_post(body % (text, b'"replayed": true, "group_id": "%d"' % number)) for number in range(3)]
    queue.add(posts)
    queue.register(registration(batch_size=4))  # It queues them afresh.
    assert [each.replayed for each in take(queue)] == [False, False]
    assert [each.replayed for each in take(queue, acknowledged=False)] == [False, True]
    assert [text in each for each in queue.handed_out(2)] == [True, True]


@pytest.mark.parametrize(
    "fields",
    [
        {"advantages": [[0, "nan"]]},
        {"ref_logprobs": [["-inf"]]},
        {"distill_logprobs": [[["nan"]]]},
        {"logged_metrics": {"a": ["inf"]}},
        {"failures": {"2": "of no sequence"}},
    ],
)
def test_an_optional_field_that_no_trainer_could_read_is_refused_by_name(fields):
    assert malformed(read_post(json.dumps(posted(**fields)).encode()).group).split()[0] in fields


def test_a_failure_or_an_unscored_mark_on_any_sequence_is_its_episodes():
    fields = {"episode_ids": [0, 0], "scores": [1, 1], "failures": {"1": "late"}, "overrides": [{}, {"unscored": True}]}
    [episode] = to_group(read_post(json.dumps(posted(**fields)).encode()).group).episodes
    assert (episode.failure, episode.scored) == ("late", False)


def test_the_fields_about_graders_and_prompts_may_be_null():
    fields = dict.fromkeys(["failures", "logged", "logged_metrics", "prompting", "reward_parts"])
    group = to_group(read_post(json.dumps(posted(**fields)).encode()).group)
    assert (group.logged_metrics, group.prompting, group.episodes[0].failure) == ({}, {}, None)


@given(st.lists(st.floats() | st.floats(-1.1e9, 1.1e9), min_size=1, max_size=5))
@example([LARGEST_NUMBER, -LARGEST_NUMBER])
@example([math.nextafter(LARGEST_NUMBER, math.inf)])
@example([0.0, math.nan])
def test_a_row_of_numbers_is_refused_just_if_one_of_them_would_be(values):
    group = PostedGroup([[1] * len(values)], [[1] * len(values)], [0.0], [values])
    assert (malformed(group) is None) == all(abs(value) <= LARGEST_NUMBER for value in values)
