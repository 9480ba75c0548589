"""Turns a problem into a scored group. The ids go from the server to the trainer untouched."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from random import Random

from grpo_trainer.config.options import SamplingOptions
from grpo_trainer.envs.base import Environment, Problem
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.net.waiting import Waiting
from grpo_trainer.wire.generation import GenerateReply, Tokenized
from grpo_trainer.wire.rollouts import MASKED, NO_LOGPROB, Group
from grpo_trainer.wire.weights import WEIGHTS_PATH, ServerInfo

MAX_REQUESTS_IN_FLIGHT = 256


def checked_problems(problems: Sequence[Problem]) -> list[Problem]:
    listed = list(problems)
    for each in listed:
        if not isinstance(each, Problem):
            raise UserError(f"The environment gave {each!r:.60} as a problem; wrap each in Problem(prompt, answer).")
    return listed


@contextmanager
def first_error() -> Iterator[None]:
    """Many tasks fail for one reason, which is best read alone."""
    try:
        yield
    except ExceptionGroup as failures:
        while isinstance(failures.exceptions[0], ExceptionGroup):
            failures = failures.exceptions[0]
        raise failures.exceptions[0] from None


class Sampler:
    def __init__(self, config: SamplingOptions, environment: Environment, server: AsyncClient) -> None:
        self._config = config
        self._environment = environment
        self._server = server
        self._shaping = {"temperature": config.temperature, "top_p": config.top_p, "top_k": config.top_k}
        self._grading = asyncio.Lock()
        self._waiting = Waiting()

    async def serves(self, attempt: str) -> bool:
        """Whether the server holds this trainer's weights. Another server's answers would never improve."""
        version = (await self._server.call("GET", WEIGHTS_PATH, reply_type=ServerInfo)).weight_version
        if version is not None and version.attempt == attempt:
            return True
        self._waiting.say(f"the trainer to attach to {self._server.peer}; both must have the same --vllm-port")
        return False

    async def scored_group(self, problem: Problem, size: int, seed: int, max_token_len: int) -> Group:
        reply = await self._generate(problem, max_token_len, n=size, seed=seed, **self._shaping)
        prompt = reply.prompt_token_ids
        return Group(
            tokens=[prompt + answer for answer in reply.token_ids],
            masks=[[MASKED] * len(prompt) + answer for answer in reply.token_ids],
            scores=[await self._reward(problem, text) for text in reply.text],
            inference_logprobs=[
                [NO_LOGPROB] * len(prompt) + [at[0][token] for token, at in zip(answer, logprobs, strict=True)]
                for answer, logprobs in zip(reply.token_ids, reply.logprobs, strict=True)
            ],
            messages=[[*problem.messages, {"role": "assistant", "content": text}] for text in reply.text],
            generation_params=self._shaping | {"max_tokens": self._config.max_new_tokens},
            finish_reasons=reply.finish_reasons,
            weight_version=reply.weight_version,
        )

    async def correct_counts(
        self, problems: list[Problem], samples: int = 1, seeds: Random | None = None, max_token_len: int = -1
    ) -> list[int]:
        """For each problem, how many answers earn 1 or more. A lone answer is greedy."""
        slots = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)

        async def count(problem: Problem, seed: int) -> int:
            sampling = {"temperature": 0.0} if samples == 1 else self._shaping | {"n": samples, "seed": seed}
            async with slots:
                reply = await self._generate(problem, max_token_len, **sampling)
                return sum([await self._reward(problem, text) >= 1 for text in reply.text])

        async with asyncio.TaskGroup() as tasks:
            counts = [tasks.create_task(count(each, (seeds or Random()).getrandbits(48))) for each in problems]
        return [each.result() for each in counts]

    async def _generate(self, problem: Problem, max_token_len: int, **sampling: float) -> GenerateReply:
        prompt = await self._tokenize(problem)
        limit = min(prompt.max_model_len, max_token_len) if max_token_len > 0 else prompt.max_model_len
        if prompt.count >= limit:
            raise UserError(
                f"A prompt of {prompt.count} tokens leaves no room for an answer within {limit}; "
                "raise the trainer's --seq-len or the server's --max-model-len."
            )
        max_tokens = min(self._config.max_new_tokens, limit - prompt.count)
        request = {"prompt": {"prompt_token_ids": prompt.tokens}, "max_tokens": max_tokens, **sampling}
        return await self._server.call("POST", "/generate", request, GenerateReply)

    async def _tokenize(self, problem: Problem) -> Tokenized:
        """The server applies the chat template, so the environment needs no tokenizer that could differ."""
        try:
            return await self._server.call("POST", "/tokenize", {"messages": problem.messages}, Tokenized)
        except Refused as error:
            raise UserError(
                f"The server cannot make a prompt of the messages ({error}); use a model with a chat template."
            ) from None

    async def _reward(self, problem: Problem, completion: str) -> float:
        # One at a time, so that a grader need not be thread-safe; off the loop, so that heartbeats go on.
        async with self._grading:
            reward = await asyncio.to_thread(self._environment.reward, problem, completion)
        if not isinstance(reward, Real) or not math.isfinite(reward):
            raise UserError(f"The reward for {completion[:60]!r} is {reward!r}; make reward() return a finite number.")
        return float(reward)
