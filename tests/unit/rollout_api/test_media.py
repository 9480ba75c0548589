"""The queue keeps each image once, for as long as a group needs it."""

import base64
import random

import pytest

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.errors import Refused
from grpo_trainer.rollout_api.queue import GroupQueue
from grpo_trainer.wire.atropos import to_group
from grpo_trainer.wire.images import Image
from tests.support.errors import raising
from tests.support.groups import decoded, group, registration, sweep
from tests.support.posts import add
from tests.support.vision import image

CAT, DOG = image(0), image(1)


def seeing(store, **options):
    queue = GroupQueue(store, QueueOptions(**options), seed=0)
    queue.register(registration(None, batch_size=4, takes_images=True))
    return queue


def stored(store):
    return {each for (each,) in store.execute("SELECT reference FROM images")}


def fetched(queue):
    """The next batch's groups, with the images of their samples. It is then acknowledged."""
    assert queue.take(lambda _: {}, False)
    sweep(queue)
    batch = decoded(queue.handed_out(queue.ledger.step))
    groups = {each.group_id: to_group(each, fetch=queue.media.image) for each in batch}
    queue.acknowledge(queue.ledger.step)
    sweep(queue)
    return {name: [episode.samples[0].images for episode in each.episodes] for name, each in groups.items()}


@pytest.mark.parametrize(
    ("posted", "expected"),
    [
        (base64.b64encode(CAT.content).decode(), [(CAT,), (CAT,)]),
        ([CAT.url, None], [(CAT,), ()]),
        ([[CAT.url, DOG.url], [DOG.reference]], [(CAT, DOG), (DOG,)]),
    ],
    ids=["one for all", "one each", "lists"],
)
def test_a_posted_group_comes_back_with_its_images(store, posted, expected):
    add(queue := seeing(store), [group(2, images=posted, group_id="a"), group(2, images=posted)])
    assert stored(store) == {each.reference for images in expected for each in images}
    assert fetched(queue)["a"] == expected and not stored(store)


@pytest.mark.parametrize(
    ("posted", "code"),
    [
        ([CAT.url], "image_invalid"),
        ("https://example.invalid/cat.png", "image_invalid"),
        ([DOG.url, Image.of(CAT.content[:200]).url], "image_invalid"),
        ([CAT.reference] * 2, "image_missing"),
        ([[CAT.url] * 65] * 2, "over_limit"),
    ],
)
def test_a_group_with_a_bad_image_is_refused_and_leaves_nothing(store, posted, code):
    with raising(code, Refused):
        add(queue := seeing(store), [group(2, images=posted)])
    assert not stored(store) and queue.ledger.accepted == 0


def test_groups_that_came_before_the_trainer_keep_their_images(store):
    queue = GroupQueue(store, QueueOptions(), seed=0)
    add(queue, [group(4, images="no image"), group(4, images=CAT.url, group_id="a")])
    queue.register(registration(None, batch_size=4, takes_images=True))
    assert fetched(queue) == {"a": [(CAT,)] * 4}


@pytest.mark.parametrize("replay", [{}, {"replay_fraction": 0.5, "replay_capacity": 3}], ids=["plain", "replay"])
def test_over_200_steps_no_image_is_lost_and_the_store_does_not_grow(store, replay):
    queue, rng, own, sizes = seeing(store, **replay), random.Random(0), {}, []
    for step in range(200):
        for number in range(queue.fresh_per_batch() // 2):
            own[name := f"{step}-{number}"] = image(rng.choice([0, len(own)]), 64, 64)
            add(queue, [group(2, images=own[name].url, group_id=name)])
        for name, images in fetched(queue).items():
            assert [each.content for (each,) in images] == [own[name].content] * 2
        assert len(stored(store)) <= replay.get("replay_capacity", 0)
        sizes.append(store.value("PRAGMA page_count"))
    assert max(sizes[100:]) <= max(sizes[:100]) + 8  # One image takes four pages, and the receipts take a few.
