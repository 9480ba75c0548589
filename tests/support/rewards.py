"""Reward functions as users write them, and as they go wrong."""

import asyncio
import os
import subprocess
import sys
import time


def columns(completion, answer, level):
    print("A print must not get in the way of the reply.")
    return len(completion) + len(answer) * level


async def together(completion, **_):
    """Each waits for another, so they must run at once."""
    together.barrier = getattr(together, "barrier", None) or asyncio.Barrier(2)
    await together.barrier.wait()
    return 1 / len(completion)


def moody(completion):
    if completion == "hang":
        subprocess.run(["sleep", "600"])
    if completion == "spin":
        9 ** (9**99)
    if completion == "crash":
        os._exit(3)
    if completion == "slow":
        time.sleep(0.5)
    if completion == "exit":
        sys.exit(1)
    return {"none": None, "nan": float("nan"), "text": "1"}[completion] if completion.isalpha() else float(completion)


async def moody_async(completion):
    await asyncio.sleep(600 * (completion == "wait"))
    return moody(completion)


def moody_batch(completions, **kwargs):
    return [moody(each) for each in completions]


def some(completions, level, **kwargs):
    return [None if each == 0 else len(text) for text, each in zip(completions, level, strict=True)]


def too_few(completions):
    return [1.0]


def only_the_self_test(completion_ids):
    return 1 / (completion_ids == [0])


def orphaning(completion):
    with open(completion, "w") as file:
        file.write(str(subprocess.Popen(["sleep", "600"]).pid))
    os._exit(1)
