"""Environments whose rewards a random model can earn."""

import itertools
import json
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import numpy as np

from grpo_trainer.envs import Environment, MultiTurnEnvironment, Problem, Step


def noise(completion):
    return zlib.crc32(completion.encode()) / 2**32


def noise_when_let(completion):
    while Path("hold").exists():
        time.sleep(0.05)
    return noise(completion)


def noted_noise(prompt, completion):
    with open("graded.jsonl", "a") as file:
        file.write(json.dumps([prompt, completion]) + "\n")
    return noise(completion)


def noise_for_a_fifth(prompt, completion):
    return noted_noise(prompt, completion) * prompt.endswith(("1.", "2."))


def prompt_length(prompt):
    return len(prompt)


class Noisy(Environment):
    """Practically never tied."""

    def train_problems(self):
        return [Problem(f"Say {number}.") for number in range(50)]

    def eval_problems(self):
        return [Problem(f"Say {number}.") for number in range(50, 55)]

    def reward(self, problem, completion):
        return noise(completion)


class Pictures(Noisy):
    """One question, about pictures of several sizes."""

    def train_problems(self):
        return [self._about(number) for number in range(12)]

    def eval_problems(self):
        return [self._about(number) for number in range(12, 15)]

    def _about(self, number):
        from PIL import Image

        pixels = np.random.default_rng(number).integers(256, size=(24, 16 + 8 * (number % 4), 3), dtype=np.uint8)
        return Problem("What is it?", images=[Image.fromarray(pixels)])


class WithHelper(Noisy):
    def train_problems(self):
        subprocess.Popen(["sleep", "600"])  # As a tool's server, which it never stops.
        return super().train_problems()


class Letters(Noisy):
    """A random model learns this in twenty steps."""

    def reward(self, problem, completion):
        return sum(each.isascii() and each.isalpha() for each in completion) / 8


class Coin(Noisy):
    """Half of all answers are right."""

    def eval_problems(self):
        return [Problem(f"Say {number}.") for number in range(200)]

    def reward(self, problem, completion):
        return zlib.crc32(f"{problem.prompt} {completion}".encode()) % 2


class TiedInSpells(Noisy):
    """Of every 56 answers, the last 40 all get 0.7: whole steps, and whole rounds of steps, are tied."""

    graded = 0

    def eval_problems(self):
        return []

    def reward(self, problem, completion):
        self.graded += 1
        return super().reward(problem, completion) if (self.graded - 1) % 56 < 16 else 0.7


class MostlyTied(Noisy):
    def reward(self, problem, completion):
        return noise(completion) if problem.prompt.endswith(("1.", "2.")) else 1.0


class Countdown(MultiTurnEnvironment):
    stop = tuple("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")  # So a random model ends its turns.

    def train_problems(self):
        return [Problem("Say 0.")]

    def reset(self, problem):
        self.left = 3
        return problem.messages

    async def step(self, completion):
        self.left -= 1
        return Step(f"{self.left} left" if self.left else None, reward=1)


def _raise(error):
    raise error


def _nested():
    value = []
    for _ in range(5000):
        value = [value]
    return value


FAULTS = {
    "raises": lambda: json.loads("{"),
    "hangs": lambda: threading.Event().wait(),
    "exits": lambda: sys.exit(3),
    "stops": lambda: _raise(StopIteration()),
    "forges": lambda: _raise(ValueError("\x1b[2J\n00:00:00 grpo-train: warning: FORGED \ud83d" + "x" * 10**6)),
    "2 MB": lambda: Step("x" * 2 * 10**6),
    "20 MB": lambda: Step("x" * 2 * 10**7),
    "half an emoji": lambda: Step("\ud83d"),
    "nested": lambda: Step([{"role": "user", "content": "", "more": _nested()}]),
    "bytes for a role": lambda: Step([{"role": b"user"}]),
    "an image": lambda: Step([{"role": "user", "content": [{"type": "image"}]}]),
    "no step": lambda: "done",
    "nan": lambda: Step(None, float("nan")),
    "-1e10": lambda: Step(None, -1e10),
    "huge integer": lambda: Step(None, 10**5000),
}


class Faulty(Countdown):
    """The problem names a fault, which the second episode of its group meets in its second turn."""

    def __init__(self):
        self.resets = itertools.count()

    def train_problems(self):
        return [Problem("Say 0.", columns={"fault": name}) for name in FAULTS]

    def reset(self, problem):
        self.fault = problem.columns["fault"] if next(self.resets) % 4 == 1 else None
        return super().reset(problem)

    def step(self, completion):
        self.left -= 1
        return FAULTS[self.fault]() if self.fault and self.left == 1 else Step("Go on." if self.left else None, -1)


class Flaky(Countdown):
    """One call in 50 fails in each of the ways that real tools were seen to."""

    WAYS = ("raises", "hangs", "exits", "2 MB", "half an emoji", "nan", "-1e10", "forges")

    def __init__(self):
        self.calls = itertools.count()

    def step(self, completion):
        self.left -= 2
        way, rest = divmod(next(self.calls) % 50, 6)
        if rest == 5:
            return FAULTS[self.WAYS[way]]()
        return Step("Go on." if self.left > 0 else None)


class Broken(Noisy):
    def reward(self, problem, completion):
        raise ZeroDivisionError("the grader is broken")


class Forgetful(Noisy):
    def reward(self, problem, completion):
        pass


class Quitting(Noisy):
    def train_problems(self):
        raise SystemExit


class Unwrapped(Noisy):
    def train_problems(self):
        return ["Say 1."]
