"""Turns a problem into a scored group. The ids go from the server to the trainer untouched."""

import asyncio
import math
from numbers import Real

from grpo_trainer.config.roles import EnvConfig
from grpo_trainer.envs.base import Environment, Problem
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.net.waiting import Waiting
from grpo_trainer.wire.generation import GenerateReply, Tokenized
from grpo_trainer.wire.rollouts import MASKED, NO_LOGPROB, Group
from grpo_trainer.wire.weights import WEIGHTS_PATH, ServerInfo


class Sampler:
    def __init__(self, config: EnvConfig, environment: Environment, server: AsyncClient) -> None:
        self._config = config
        self._environment = environment
        self._server = server
        self._grading = asyncio.Lock()
        self._waiting = Waiting()

    async def serves(self, attempt: str) -> bool:
        """Whether the server holds this trainer's weights. Another server's answers would never improve."""
        version = (await self._server.call("GET", WEIGHTS_PATH, reply_type=ServerInfo)).weight_version
        if version is not None and version.attempt == attempt:
            return True
        self._waiting.say(f"the trainer to attach to {self._server.peer}; both must have the same --vllm-port")
        return False

    async def scored_group(self, problem: Problem, seed: int, max_token_len: int) -> Group:
        config = self._config
        params = {"temperature": config.temperature, "top_p": config.top_p}
        reply = await self._generate(problem, max_token_len, n=config.group_size, seed=seed, **params)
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
            generation_params=params,
            weight_version=reply.weight_version,
        )

    async def solves(self, problem: Problem, max_token_len: int) -> bool:
        reply = await self._generate(problem, max_token_len, temperature=0)
        return await self._reward(problem, reply.text[0]) >= 1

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
