"""Environments whose rewards a random model can earn."""

import json
import subprocess
import threading
import time
import zlib
from pathlib import Path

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


class Stuck(Countdown):
    def step(self, completion):
        threading.Event().wait()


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
