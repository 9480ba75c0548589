"""What an environment has to provide. Sampling, grading in isolation, pacing and posting are the runner's job."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_trainer.wire.problems import Messages, Problem

__all__ = ["Environment", "Messages", "MultiTurnEnvironment", "Problem", "Step"]  # Stored pickles name them here.


class Environment(ABC):
    """A set of problems, and how a completion is graded."""

    graders: Sequence[str] = ()
    """In place of `reward`: the graders to add up, named as --reward names them."""

    @abstractmethod
    def train_problems(self) -> Sequence[Problem]:
        """The problems to learn from. They are shuffled anew for each epoch."""

    def eval_problems(self) -> Sequence[Problem]:
        """Held-out problems. An answer counts as correct when its reward is 1 or more."""
        return []

    def reward(self, problem: Problem, completion: str) -> float:
        """Grade the text of one answer. It runs in worker processes, each with an instance of its own."""
        raise NotImplementedError


@dataclass(frozen=True)
class Step:
    """An environment's answer to one turn of the model's."""

    observation: str | Messages | None = None
    """What the model is told next, as a user message or as chat messages. None ends the episode."""
    reward: float = 0.0


class MultiTurnEnvironment(Environment):
    """Each episode gets a shallow copy of the instance, so `reset` may keep its state on `self`."""

    stop: Sequence[str] = ()
    """Texts that end the model's turn, such as the closing tag of a tool call."""

    def reset(self, problem: Problem) -> Messages:
        """Begin an episode, and return its opening messages."""
        return problem.messages

    @abstractmethod
    def step(self, completion: str) -> Step:
        """Answer one turn of the model's. This and `reset` may be async."""
