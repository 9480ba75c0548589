"""Makes samples of an episode's turns: each sampled token is trained once, after the ids that it was sampled after."""

from dataclasses import dataclass, field

import numpy as np

from grpo_trainer.wire.episodes import Floats, Sample
from grpo_trainer.wire.images import Image
from grpo_trainer.wire.weights import WeightVersion


@dataclass(frozen=True)
class Turn:
    """One completion, with the ids that it was sampled after."""

    prompt: list[int]
    ids: list[int]
    logprobs: list[float]
    text: str
    finish_reason: str
    version: WeightVersion | None
    images: tuple[Image, ...] = ()
    """Those of its prompt."""


@dataclass(eq=False)
class _Sequence:
    """A sample that further turns may join."""

    number: int
    version: WeightVersion | None
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    images: tuple[Image, ...] = ()
    rewards: dict[int, float] = field(default_factory=dict)
    """What single turns have earned, by the position of each one's last token."""

    def arrays(self) -> dict[str, Floats]:
        arrays: dict[str, Floats] = {"sampler_logprobs": np.array(self.logprobs)}
        if self.rewards:
            arrays["turn_rewards"] = np.array([self.rewards.get(position, 0.0) for position in self.positions])
        return arrays

    def is_prefix_of(self, turn: Turn) -> bool:
        if turn.images[: len(self.images)] != self.images:
            return False
        # An episode's samples mostly begin alike, so their ends rule them out sooner.
        prompt, end = turn.prompt, len(self.tokens)
        return prompt[max(end - 16, 0) : end] == self.tokens[-16:] and prompt[:end] == self.tokens


class Recorder:
    """The samples of one episode."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._sequences: list[_Sequence] = []
        self.forks: list[str] = []
        """The cause of each sample after the first."""

    def add(self, turn: Turn, fork: str = "new_chat") -> int:
        """Append a turn to the longest sample that its prompt begins with. Else it starts one, for the cause `fork`.

        Returns the sample's number, in the order in which they were started.
        """
        if extended := [each for each in self._sequences if each.is_prefix_of(turn)]:
            self._sequences.remove(sequence := max(extended, key=lambda each: len(each.tokens)))
        else:
            sequence = _Sequence(len(self._sequences), turn.version)
            self.forks += [fork] if self._sequences else []
        sequence.tokens, sequence.images = turn.prompt + turn.ids, turn.images
        sequence.positions += range(len(turn.prompt), len(sequence.tokens))
        sequence.logprobs += turn.logprobs
        self._sequences.append(sequence)
        return sequence.number

    def credit(self, reward: float) -> None:
        """Note that the latest turn has earned this part of the episode's reward. Only a critic tells when it came."""
        sequence = self._sequences[-1]
        if reward and sequence.positions:
            sequence.rewards[sequence.positions[-1]] = sequence.rewards.get(sequence.positions[-1], 0.0) + reward

    def samples(self) -> list[Sample]:
        """The samples so far. The last one ends with the latest turn."""
        return [
            Sample(
                np.array(each.tokens),
                np.array(each.positions),
                each.arrays(),
                self._temperature,
                each.version,
                images=each.images,
            )
            for each in self._sequences
            if each.positions
        ]
