"""Samples answers, over one turn or several. Ids are only ever appended: no text is tokenised a second time."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from numbers import Real
from random import Random
from typing import Any

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.base import Environment, Messages, MultiTurnEnvironment, Problem, Step
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.threads import in_background
from grpo_trainer.wire.generation import GenerateReply, Tokenized
from grpo_trainer.wire.rollouts import MASKED, NO_LOGPROB
from grpo_trainer.wire.weights import WeightVersion


class PromptTooLong(Exception):
    pass


@dataclass
class Episode:
    messages: Messages
    limit: int
    """The most tokens that it may have."""
    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    last_turn_ids: list[int] = field(default_factory=list)
    finish_reason: str = "stop"
    version: WeightVersion | None = None
    """Of its oldest token."""
    step_rewards: float = 0.0

    @property
    def completion(self) -> str:
        return self.messages[-1]["content"]

    def append_given(self, ids: list[int]) -> None:
        self.tokens += ids
        self.mask += [MASKED] * len(ids)
        self.logprobs += [NO_LOGPROB] * len(ids)

    def append_sampled(self, reply: GenerateReply, choice: int) -> None:
        self.last_turn_ids = ids = reply.token_ids[choice]
        self.tokens += ids
        self.mask += ids
        self.logprobs += [at[0][token] for token, at in zip(ids, reply.logprobs[choice], strict=True)]
        self.messages = [*self.messages, {"role": "assistant", "content": reply.text[choice]}]
        self.finish_reason, self.version = reply.finish_reasons[choice], self.version or reply.weight_version


class Player:
    def __init__(self, options: TaskOptions, environment: Environment, server: AsyncClient) -> None:
        self._options = options
        self._environment = environment
        self._server = server
        self.oldest_version: WeightVersion | None = None
        """A server with older weights, or another trainer's, is told not to answer."""
        self.turns = options.max_turns if isinstance(environment, MultiTurnEnvironment) else 1

    async def play(
        self, problem: Problem, count: int, seed: int, max_token_len: int, sampling: dict[str, Any]
    ) -> list[Episode]:
        if not isinstance(environment := self._environment, MultiTurnEnvironment):
            opening = await self._open(problem.messages, max_token_len)
            reply = await self._generate(opening, sampling | {"n": count, "seed": seed})
            episodes = [Episode(opening.messages, opening.limit) for _ in range(count)]
            for choice, episode in enumerate(episodes):
                episode.append_given(opening.tokens)
                episode.append_sampled(reply, choice)
            return episodes
        stop = [environment.stop] if isinstance(environment.stop, str) else list(environment.stop)
        sampling = sampling | {"stop": stop, "include_stop_str_in_output": bool(stop)}
        games = [copy.copy(environment) for _ in range(count)]
        episodes = [
            await self._open(_as_messages("reset", await self._call(game.reset, problem)), max_token_len)
            for game in games
        ]
        async with asyncio.TaskGroup() as tasks:
            for number, (game, episode) in enumerate(zip(games, episodes, strict=True)):
                tasks.create_task(self._converse(game, episode, Random(f"{seed} {number}"), sampling))
        return episodes

    async def _converse(
        self, game: MultiTurnEnvironment, episode: Episode, seeds: Random, sampling: dict[str, Any]
    ) -> None:
        for turn in range(1, self.turns + 1):
            episode.append_sampled(await self._generate(episode, sampling | {"seed": seeds.getrandbits(48)}), 0)
            step = await self._call(game.step, episode.completion)
            if not (isinstance(step, Step) and isinstance(step.reward, Real) and math.isfinite(step.reward)):
                raise UserError(
                    f"step() returned {step!r:.80}",
                    "make it return Step(observation, a finite reward)",
                    code="environment_returned_junk",
                )
            episode.step_rewards += step.reward
            if step.observation is None or episode.finish_reason == "length":
                return
            told = _as_messages("step", step.observation)
            ids = await self._ids_between_turns(told, episode.tokens[-1])
            if turn == self.turns or len(episode.tokens) + len(ids) >= episode.limit:
                episode.finish_reason = "length"
                return
            episode.append_given(ids)
            episode.messages = [*episode.messages, *told]

    async def _ids_between_turns(self, told: Messages, last_id: int) -> list[int]:
        """What the chat template puts after an answer: the ending that two chats share, which differ only in it."""
        chats = [[{"role": "user", "content": "?"}, {"role": "assistant", "content": each}, *told] for each in "ab"]
        first, second = await asyncio.gather(*map(self._tokenize, chats))
        backwards = zip(reversed(first.tokens), reversed(second.tokens), strict=False)
        ids = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], backwards)][::-1]
        return ids[1:] if ids[:1] == [last_id] else ids  # The model may have ended its turn itself.

    async def _open(self, messages: Messages, max_token_len: int) -> Episode:
        if (system := self._options.system_prompt) is not None:
            messages = [{"role": "system", "content": system}, *(each for each in messages if each["role"] != "system")]
        prompt = await self._tokenize(messages)
        limit = min(prompt.max_model_len, max_token_len) if max_token_len > 0 else prompt.max_model_len
        if prompt.count > (most := min(limit - 1, self._options.max_prompt_tokens or limit)):
            raise PromptTooLong(f"{prompt.count} tokens, where {most} fit")
        episode = Episode(messages, limit)
        episode.append_given(prompt.tokens)
        return episode

    async def _generate(self, episode: Episode, sampling: dict[str, Any]) -> GenerateReply:
        max_tokens = min(self._options.max_new_tokens, episode.limit - len(episode.tokens))
        request = {"prompt": {"prompt_token_ids": episode.tokens}, "max_tokens": max_tokens, **sampling}
        request["oldest_version"] = self.oldest_version
        return await self._server.call("POST", "/generate", request, GenerateReply)

    async def _tokenize(self, messages: Messages) -> Tokenized:
        """The server applies the chat template, so the environment needs no tokenizer that could differ."""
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
