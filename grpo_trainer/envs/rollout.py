"""The one contract of an environment, `rollout(problem, policy) -> Episode`, and the policy that records its tokens.

Ids are only ever appended: no text that the model wrote is tokenised a second time.
"""

import asyncio
import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from numbers import Real
from random import Random
from typing import Any, Protocol

import numpy as np

from grpo_trainer.base.threads import in_background
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.base import Environment, MultiTurnEnvironment, Step
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.wire.episodes import Episode, Sample
from grpo_trainer.wire.generation import GenerateReply, Tokenized
from grpo_trainer.wire.problems import Messages, Problem
from grpo_trainer.wire.weights import WeightVersion


class PromptTooLong(Exception):
    """The prompt leaves no room for a completion."""


class Rollout(Protocol):
    """One way to attempt a problem."""

    max_turns: int

    async def __call__(self, problem: Problem, policy: "Policy") -> Episode:
        """Play one episode. Its reward is what the attempt itself has earned, and the graders add theirs."""


def rollout_of(environment: Environment, options: TaskOptions) -> Rollout:
    """The contract's implementation for a user's class."""
    return Conversation(environment, options) if isinstance(environment, MultiTurnEnvironment) else OneQuestion()


class OneQuestion:
    """A prompt, and one completion."""

    max_turns = 1

    async def __call__(self, problem: Problem, policy: "Policy") -> Episode:
        """Sample the completion in one request with those of the group's other episodes."""
        await policy.begin(problem.messages)
        await policy.respond(with_group=True)
        return policy.episode()


class Conversation:
    """Turns between the model and a `MultiTurnEnvironment`."""

    def __init__(self, environment: MultiTurnEnvironment, options: TaskOptions) -> None:
        self._environment, self._options, self.max_turns = environment, options, options.max_turns

    async def __call__(self, problem: Problem, policy: "Policy") -> Episode:
        """Go on until the environment ends the episode, or a limit cuts it off."""
        game, reward = copy.copy(self._environment), 0.0
        stop = [game.stop] if isinstance(game.stop, str) else list(game.stop)
        async with policy.group.in_order:  # The copies may share a random generator.
            opening = _as_messages("reset", await self._call(game.reset, problem))
        await policy.begin(opening)
        for turn in range(1, self.max_turns + 1):
            step = await self._call(game.step, await policy.respond(stop))
            if not (isinstance(step, Step) and isinstance(step.reward, Real) and math.isfinite(step.reward)):
                raise UserError(
                    f"step() returned {step!r:.80}",
                    "make it return Step(observation, a finite reward)",
                    code="environment_returned_junk",
                )
            reward += step.reward
            if step.observation is None or policy.finish_reason == "length":
                break
            observation = _as_messages("step", step.observation)
            if turn == self.max_turns or not await policy.observe(observation):
                policy.finish_reason = "length"
                break
        return policy.episode(reward)

    async def _call(self, method: Callable[..., Any], argument: Any) -> Any:
        """Off the loop, so that heartbeats go on. It holds the episode's state, so it cannot move to a worker."""
        deadline = asyncio.timeout(self._options.tool_timeout)
        try:
            async with deadline:
                if inspect.iscoroutinefunction(method):
                    return await method(argument)
                return await asyncio.wrap_future(in_background(lambda: method(argument)))
        except TimeoutError:
            if not deadline.expired():
                raise
            raise UserError(
                f"{method.__name__}() took over {self._options.tool_timeout:g} s",
                "raise --tool-timeout",
                code="tool_timeout",
            ) from None


class Sampler:
    """An environment's calls to the inference server."""

    def __init__(self, server: AsyncClient, options: TaskOptions) -> None:
        self._server, self.options = server, options
        self.oldest_version: WeightVersion | None = None
        """A server with older weights, or another trainer's, is told not to answer."""

    async def generate(self, tokens: list[int], limit: int, settings: dict[str, Any]) -> GenerateReply:
        """Sample after these ids, up to `limit` tokens in all."""
        max_tokens = min(self.options.sampling.max_new_tokens, limit - len(tokens))
        request = {"prompt": {"prompt_token_ids": tokens}, "max_tokens": max_tokens, **settings}
        return await self._server.call(
            "POST", "/generate", request | {"oldest_version": self.oldest_version}, GenerateReply
        )

    async def ids_between_turns(self, observation: Messages, last_id: int) -> list[int]:
        """What the chat template puts after a completion: the ending that two chats share, which differ only in it."""
        chats = [
            [{"role": "user", "content": "?"}, {"role": "assistant", "content": each}, *observation] for each in "ab"
        ]
        first, second = await asyncio.gather(*map(self.tokenize, chats))
        backwards = zip(reversed(first.tokens), reversed(second.tokens), strict=False)
        ids = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], backwards)][::-1]
        return ids[1:] if ids[:1] == [last_id] else ids  # The model may have ended its turn itself.

    async def tokenize(self, messages: Messages) -> Tokenized:
        """Have the server apply its chat template, so that the environment needs no tokenizer that could differ."""
        try:
            return await self._server.call("POST", "/tokenize", {"messages": messages}, Tokenized)
        except Refused as error:
            # vLLM's own route has no code for this, and names the fault only in words.
            if error.code == "text_too_long" or (error.code == "peer_refused" and "characters" in error.cause):
                raise PromptTooLong("too many characters to tokenise") from None
            raise UserError(
                f"The server cannot make a prompt of the messages ({error})",
                "use a model with a chat template",
                code="chat_template_failed",
            ) from None


@dataclass
class GroupRequests:
    """What the episodes of one group have in common."""

    sampler: Sampler
    size: int
    seed: int
    settings: dict[str, Any]
    max_token_len: int
    """The trainer's longest sequence, or -1."""
    in_order: asyncio.Lock = field(default_factory=asyncio.Lock)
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
        self._seeds = Random(f"{group.seed} {number}")
        self._messages: Messages = []
        self._samples: list[Sample] = []
        self._version: WeightVersion | None
        self._clear([])

    async def begin(self, messages: Messages) -> None:
        """Begin a new sample from this chat. Any earlier one stays part of the episode."""
        options, most_tokens = self._sampler.options, self.group.max_token_len
        if options.system_prompt is not None:
            others = [message for message in messages if message["role"] != "system"]
            messages = [{"role": "system", "content": options.system_prompt}, *others]
        prompt: Tokenized = await self.group.once(messages, lambda: self._sampler.tokenize(messages))
        self._limit = min(prompt.max_model_len, most_tokens) if most_tokens > 0 else prompt.max_model_len
        if prompt.count > (most := min(self._limit - 1, options.max_prompt_tokens or self._limit)):
            raise PromptTooLong(f"{prompt.count} tokens, where {most} fit")
        self._samples, self._messages = self._all_samples(), messages
        self._clear(prompt.tokens)

    async def respond(self, stop: Sequence[str] = (), with_group: bool = False) -> str:
        """Sample the model's next turn, and return its text.

        `with_group` is for a prompt that all of the group's episodes have: one request then samples for them all.
        """
        group, choice = self.group, self._number if with_group else 0
        settings = group.settings | ({"stop": list(stop), "include_stop_str_in_output": True} if stop else {})
        settings |= {"n": group.size, "seed": group.seed} if with_group else {"seed": self._seeds.getrandbits(48)}
        generate = partial(self._sampler.generate, list(self._tokens), self._limit, settings)
        reply: GenerateReply = await (group.once(self._tokens, generate) if with_group else generate())

        ids = reply.token_ids[choice]
        self._positions += range(len(self._tokens), len(self._tokens) + len(ids))
        self._tokens += ids
        self._logprobs += [position[0][token] for token, position in zip(ids, reply.logprobs[choice], strict=True)]
        self._version = self._version or reply.weight_version
        self._messages = [*self._messages, {"role": "assistant", "content": reply.text[choice]}]
        self.finish_reason = reply.finish_reasons[choice]
        return reply.text[choice]

    async def observe(self, messages: Messages) -> bool:
        """Add the environment's reply to the sample. Returns False, and adds nothing, if no turn could follow it."""
        ids = await self._sampler.ids_between_turns(messages, self._tokens[-1])
        if len(self._tokens) + len(ids) >= self._limit:
            return False
        self._tokens += ids
        self._messages = [*self._messages, *messages]
        return True

    def episode(self, reward: float = 0.0) -> Episode:
        """All that has been recorded."""
        return Episode(self._all_samples(), float(reward), self._messages, self.finish_reason)

    def _all_samples(self) -> list[Sample]:
        if not self._positions:
            return self._samples
        arrays, temperature = {"sampler_logprobs": np.array(self._logprobs)}, self.group.settings["temperature"]
        return [
            *self._samples,
            Sample(np.array(self._tokens), np.array(self._positions), arrays, temperature, self._version),
        ]

    def _clear(self, prompt: list[int]) -> None:
        self._tokens = list(prompt)
        self._positions: list[int] = []
        self._logprobs: list[float] = []
        self._version = None


def _as_messages(method: str, given: Any) -> Messages:
    messages = Problem(given).messages
    if not (
        messages and isinstance(messages, list) and all(isinstance(each, dict) and "role" in each for each in messages)
    ):
        raise UserError(
            f"{method}() gave {given!r:.80}",
            "give a text, or a list of chat messages",
            code="environment_returned_junk",
        )
    return messages
