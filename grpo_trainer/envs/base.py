"""What an environment has to provide. Sampling, pacing and posting are the runner's job."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    prompt: str | list[dict[str, str]]
    """A lone user message, or a list of chat messages."""
    answer: str = ""

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt


class Environment(ABC):
    @abstractmethod
    def train_problems(self) -> Sequence[Problem]:
        """The problems to learn from. They are shuffled anew for each epoch."""

    def eval_problems(self) -> Sequence[Problem]:
        """Held-out problems. A greedy answer counts as correct when its reward is 1 or more."""
        return []

    @abstractmethod
    def reward(self, problem: Problem, completion: str) -> float:
        """Grade the text of one answer. Higher is better."""
