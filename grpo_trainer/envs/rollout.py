"""The one contract of an environment, `rollout(problem, policy) -> Episode`, and the policy that records its tokens.

Ids are only ever appended: no text that the model wrote is tokenised a second time.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any, Protocol

import numpy as np

from grpo_trainer.envs.prompts import Opening, PromptTooLong
from grpo_trainer.envs.recorder import Recorder, Turn
from grpo_trainer.envs.sampler import Sampler
from grpo_trainer.errors import UserError
from grpo_trainer.wire.episodes import Episode, Sample
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.grading import Failure
from grpo_trainer.wire.images import IMAGES_A_SAMPLE, Image, images_in
from grpo_trainer.wire.problems import Messages, Problem
from grpo_trainer.wire.prompts import Prompt, Reply

_OF_MESSAGES = (
    "chat_refused",
    "chat_template_failed",
    "request_invalid",
    "over_limit",
    "image_invalid",
    "image_too_large",
)


class EpisodeFailed(Exception):
    """Something has broken one episode off. The others go on."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Rollout(Protocol):
    """One way to attempt a problem."""

    max_turns: int

    async def __call__(self, problem: Problem, policy: "Policy") -> Episode:
        """Play one episode. Its reward is what the attempt itself has earned, and the graders add theirs."""


class OneQuestion:
    """A prompt, and one completion."""

    max_turns = 1

    async def __call__(self, problem: Problem, policy: "Policy") -> Episode:
        """Sample the completion in one request with those of the group's other episodes."""
        await policy.begin(problem.messages)
        await policy.respond(with_group=True)
        return policy.episode()


@dataclass
class GroupRequests:
    """What the episodes of one group have in common."""

    sampler: Sampler
    problem: Problem
    size: int
    seed: int
    settings: dict[str, Any]
    max_token_len: int
    """The trainer's longest sequence, or -1."""
    is_held_out: bool = False
    in_order: asyncio.Lock = field(default_factory=asyncio.Lock)
    has_hung: bool = False
    _calls: dict[str, asyncio.Future[Any]] = field(default_factory=dict)

    async def once(self, key: Any, call: Callable[[], Awaitable[Any]]) -> Any:
        """Make a call for the first episode that asks with this key, and give its result to all."""
        if repr(key) not in self._calls:
            self._calls[repr(key)] = asyncio.ensure_future(call())
        return await self._calls[repr(key)]


class Policy:
    """The model, as one episode sees it. It records each sampled id, with its log-prob and its weights' version."""

    def __init__(self, group: GroupRequests, number: int) -> None:
        self.group, self._sampler, self._number = group, group.sampler, number
        self.finish_reason = "stop"
        self.earned = 0.0
        """The reward of the turns so far. An episode that breaks off keeps it, if it is a penalty."""
        self._seeds = Random(f"{group.seed} {number}")
        self._messages: Messages = []
        self._other_chats: list[Messages] = []
        self._shown: dict[str, Any] = {}
        self._shown_by_sample: dict[int, dict[str, Any]] = {}
        self.recorder = Recorder(group.settings["temperature"])

    async def begin(self, messages: Messages) -> None:
        """Begin a new sample from this chat. Any earlier one stays part of the episode."""
        with _failing_if_refused():
            opening = self._sampler.prompts.opening(self.group.problem, messages, self.group.is_held_out)
        prompt, self._limit = await self.group.once(opening, lambda: self.build(opening))
        self._opening, self._tokens, self._images = opening, prompt.tokens, images_in(opening.messages)
        self.show(opening, prompt)

    async def respond(self, stop: Sequence[str] = (), with_group: bool = False) -> str:
        """Sample the model's next turn, and return its text.

        `with_group` is for a prompt that all of the group's episodes have: one request then samples for them all.
        """
        turn = await self.sample(self._tokens, self._limit, stop, with_group, self._images)
        self._tokens = turn.prompt + turn.ids
        self.record(turn, {"role": "assistant", "content": turn.text})
        return turn.text

    async def respond_with_calls(self, with_group: bool = False) -> Reply:
        """As `respond`, but the turn is read as a message, with its reasoning and its tool calls."""
        turn = await self.sample(self._tokens, self._limit, (), with_group, self._images)
        reply = await self._sampler.prompts.parse(self._opening.request, turn.prompt, turn.ids)
        self._tokens = turn.prompt + turn.ids
        self.record(turn, reply.message)
        return reply

    async def observe(self, messages: Messages) -> bool:
        """Add the environment's reply to the sample. Returns False, and adds nothing, if no turn could follow it."""
        try:
            with _failing_if_refused():
                ids = await self._sampler.prompts.between_turns(self._opening.request, messages, self._tokens[-1])
        except PromptTooLong as error:
            raise EpisodeFailed(Failure(f"an observation has {error}")) from None
        images = self._images + images_in(messages)
        if len(self._tokens) + len(ids) >= self._limit or len(images) > IMAGES_A_SAMPLE:
            return False
        self._tokens, self._images = self._tokens + ids, images
        self._messages = [*self._messages, *({"content": None} | each for each in messages)]
        return True

    def episode(self, reward: float = 0.0) -> Episode:
        """All that has been recorded. If the model has written nothing, one sample without trained tokens stands in."""
        samples = self.recorder.samples() or [Sample(np.array([0]), np.arange(0)).with_arrays(sampler_logprobs=0)]
        forks: dict[str, Any] = {"forks": self.recorder.forks, "other_chats": self._other_chats}
        return Episode(samples, float(reward), self._messages, self.finish_reason, **self._shown | forks)

    # The steps of a turn, for a rollout whose calls overlap, or may be lost on their way.

    async def build(self, opening: Opening, is_first: bool = True) -> tuple[Prompt, int]:
        """A chat's prompt, and the most tokens that its sample may have. --max-prompt-tokens binds only the first."""
        with _failing_if_refused():
            prompt = await self._sampler.prompts.build(opening)
        trainers_most = self.group.max_token_len
        limit = min(prompt.max_model_len, trainers_most) if trainers_most > 0 else prompt.max_model_len
        flags_most = self._sampler.options.max_prompt_tokens if is_first else None
        if len(prompt.tokens) > (most := min(limit - 1, flags_most or limit)):
            raise PromptTooLong(f"{len(prompt.tokens)} tokens, where {most} fit")
        return prompt, limit

    async def sample(
        self,
        prompt: list[int],
        limit: int,
        stop: Sequence[str] = (),
        with_group: bool = False,
        images: tuple[Image, ...] = (),
    ) -> Turn:
        """Sample after these ids, up to `limit` tokens in all. Nothing is recorded."""
        group, choice = self.group, self._number if with_group else 0
        settings = group.settings | {"stop": [*stop, *self._sampler.options.prompts.stop]}
        settings |= {"n": group.size, "seed": group.seed} if with_group else {"seed": self._seeds.getrandbits(48)}
        generate = partial(self._sampler.generate, prompt, limit, settings, images)
        reply: GenerateReply = await (group.once((prompt, images), generate) if with_group else generate())
        ids = reply.token_ids[choice]
        logprobs = [position[0][token] for token, position in zip(ids, reply.logprobs[choice], strict=True)]
        return Turn(
            prompt, ids, logprobs, reply.text[choice], reply.finish_reasons[choice], reply.weight_version, images
        )

    def show(self, opening: Opening, prompt: Prompt, other_chats: Sequence[Messages] = ()) -> None:
        """Make this the episode's transcript, which graders and people see."""
        self._messages = [{"content": None} | each for each in opening.messages]
        self._shown = {"prompt_text": prompt.text, "prompt_messages": len(self._messages)}
        self._other_chats = list(other_chats)

    def record(self, turn: Turn, message: dict[str, Any], fork: str = "new_chat") -> None:
        """Have a turn trained, and add its message to the chat. `fork` is the cause, should it start a sample."""
        self._shown = self._shown_by_sample.setdefault(self.recorder.add(turn, fork), self._shown)
        self._messages, self.finish_reason = [*self._messages, message], turn.finish_reason


@contextmanager
def _failing_if_refused() -> Iterator[None]:
    """A chat that the template refuses is the fault of one episode's messages, and not of the server."""
    try:
        yield
    except UserError as error:
        if error.code not in _OF_MESSAGES:
            raise
        raise EpisodeFailed(Failure(f"its messages make no prompt: {error}")) from None
