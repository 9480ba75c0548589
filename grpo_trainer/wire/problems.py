"""Problems, a run's place in their order, and the messages of grpo-data.

An environment takes problems 0, 1, 2... from an endless order that its seed fixes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Annotated, Any

from msgspec import Meta, Struct

from grpo_trainer.wire.images import as_url, image_parts, source_of, with_image_parts, with_images_placed
from grpo_trainer.wire.ties import Outcomes

Messages = list[dict[str, Any]]
MAX_SKIPPED = 10_000
MAX_ORDERS = 256


@dataclass(frozen=True)
class Problem:
    """A prompt, with its reference answer and further columns."""

    prompt: str | Messages
    """A lone user message, or a list of chat messages."""
    answer: str = ""
    columns: dict[str, Any] = field(default_factory=dict)
    """Anything else that the grader needs, as JSON values."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `tools`."""
    as_given: dict[str, Any] = field(default_factory=dict)
    """Where a file has them otherwise: `answer` with its own type, and `prompt` with the white space around it."""

    images: list[str] = field(default_factory=list)
    """As data: URLs, or given as a file's `Path` or bytes, or as Pillow's images. They go where the prompt marks their
    places, or else before the first user's text."""

    def __post_init__(self) -> None:
        given = self.images if isinstance(self.images, list | tuple) else [self.images]
        object.__setattr__(self, "images", list(map(as_url, given)))

    def showing(self, urls: Sequence[str]) -> "Problem":
        """For a grader, whose prompt has only references: the problem with those images back in their places."""
        if urls and not isinstance(self.prompt, str):
            return replace(self, prompt=with_image_parts(self.prompt, lambda _: {"type": "image"}), images=list(urls))
        return replace(self, images=list(urls))

    @property
    def messages(self) -> Messages:
        """The prompt as a chat, with its images."""
        chat = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        return with_images_placed(chat, self.images) if self.images else chat

    @property
    def image_urls(self) -> list[str]:
        """Of all the images that the model is shown, also those of the prompt's own parts."""
        return [source_of(part) for part in image_parts(self.messages)]


class DataIndices(Struct):
    """The problems that one group used up."""

    seed: int
    indices: Annotated[list[Annotated[int, Meta(ge=0, lt=2**53)]], Meta(min_length=1, max_length=MAX_SKIPPED)]
    too_long: int = 0
    """How many of them were passed over for that."""
    passed_over: int = 0
    """How many were not sampled, as they were likely to tie. The others but the last were tied."""
    outcomes: Outcomes | None = None
    """Set if the problems were selected by their history."""


class DataPosition(Struct):
    """Which of an environment's problems have been trained on."""

    env_name: str
    seed: int
    next_index: int = 0
    skipped: list[int] = []
    """Those before `next_index` that have not been trained on: slow, queued or dropped."""

    def mark_trained(self, index: int) -> None:
        if index >= self.next_index:
            self.skipped += range(self.next_index, index)[-MAX_SKIPPED:]
            del self.skipped[:-MAX_SKIPPED]
            self.next_index = index + 1
        elif index in self.skipped:
            self.skipped.remove(index)

    def remaining(self) -> Iterator[int]:
        return chain(self.skipped, count(self.next_index))


def record_indices(positions: list[DataPosition], env_name: str, draws: DataIndices) -> None:
    position = next((each for each in positions if (each.env_name, each.seed) == (env_name, draws.seed)), None)
    if position is None:
        positions.append(position := DataPosition(env_name, draws.seed))
        del positions[:-MAX_ORDERS]
    for index in draws.indices:
        position.mark_trained(index)


class DatasetInfo(Struct):
    """What grpo-data says of its problems."""

    name: str
    env: str
    count: Annotated[int, Meta(ge=1)]
    """Of the problems to train on."""
    seed: int
    example: Problem
    held_out: list[Problem]
    graders: dict[str, float]
    """The built-in ones that suit the data, with their weights."""


class Start(Struct):
    """Of all that name one attempt, only the first moves the order."""

    attempt: Annotated[str, Meta(max_length=200)]
    position: DataPosition | None = None


class DrawRequest(Struct):
    request_id: Annotated[str, Meta(max_length=200)]
    """A retry gives the same, and gets the same problem."""
    attempt: str | None = None
    """Where given, the order must be at this trainer's place."""
    whole: bool = False
    """Unless set, the problem has only its prompt, its answer and its columns."""


class Drawn(Struct):
    seed: int
    index: int
    problem: Problem
