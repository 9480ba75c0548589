"""Posts spoilt groups to the API's own routes, and reads what it accepts as the trainer does, under a cap on memory.

Run it as `python -m tests.support.posted_fuzzer FOLDER COUNT SEED`. It prints how often each status came.
"""

import asyncio
import json
import random
import resource
import sys
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.rollout_api.service import RolloutService
from grpo_trainer.rollout_api.store import Store
from grpo_trainer.wire.atropos import BatchReply, PostedGroup, to_group
from tests.support.fuzz import GROUP, PACING, mutated_bytes
from tests.support.groups import TRAINER

MORE_MEMORY_BYTES = 2**28
CPU_SECONDS = 120


async def fuzz(store, count, rng):
    routes = {route.path: route for route in RolloutService(store, QueueOptions(replay_fraction=0.3)).routes()}
    statuses = Counter()

    async def call(path, body=None):
        status, reply = await routes[path].answer(json.dumps(body).encode() if body else b"", {})
        assert status == 200, (path, reply)
        return reply

    for _ in range(count // 50):
        await call("/reset_data")
        trainer = TRAINER | PACING | {"batch_size": 2}
        if early := rng.random() < 0.5:  # Else its own checks come when it registers.
            await call("/register", trainer)
        for _ in range(50):
            path, example = rng.choice([("/scored_data", GROUP), ("/scored_data_list", [GROUP])])
            body = mutated_bytes(example, rng)
            status, reply = await routes[path].answer(body, {})
            assert status == 200 or (status in (400, 422) and json.loads(reply)["error"]["code"]), (body, reply)
            assert len(reply) < 2000, reply
            statuses[status] += 1
        if not early:
            await call("/register", trainer)
        for step in range(1, 50):
            page = msgspec.json.decode(await call("/batch", {"step": step, "start": 0}), type=BatchReply)
            if page.batch is None:
                break
            for text in page.batch:
                assert_trainable(to_group(msgspec.json.decode(text, type=PostedGroup)))
                statuses["read"] += 1
            await call("/acknowledge", {"step": step})
        status = json.loads(await call("/status"))
        assert status["accepted"] == status["trained"] + status["queued"] + sum(status["dropped"].values())
        await call("/latest_example")
    return statuses


def assert_trainable(group):
    assert np.isfinite(group.rewards).all() and all(
        np.isfinite(np.mean(each)) for each in group.logged_metrics.values()
    )
    for sample in (sample for episode in group.episodes for sample in episode.samples if len(sample.positions)):
        sample.require_trainable()
        assert sample.tokens.min() >= 0 and sample.tokens.max() < PACING["vocab_size"]
        assert np.isfinite(sample.arrays.get("advantages", 0)).all()
        assert not np.isinf(sample.arrays["sampler_logprobs"]).any()


def main(folder, count, seed):
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + MORE_MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    store = Store(Path(folder))
    store.execute("PRAGMA synchronous = OFF")
    print(json.dumps(asyncio.run(fuzz(store, int(count), random.Random(int(seed))))))


if __name__ == "__main__":
    main(*sys.argv[1:])
