"""Puts groups into a queue as a request would."""

import msgspec

from grpo_trainer.wire.atropos import read_posts


def add(queue, groups):
    queue.add(read_posts(msgspec.json.encode(groups)))
