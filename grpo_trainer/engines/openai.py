"""The routes of vLLM's OpenAI server that the other engines also answer, in vLLM's shapes."""

import asyncio
import time
import uuid
from itertools import accumulate
from typing import Any

import msgspec

from grpo_trainer.engines.engine import Engine
from grpo_trainer.engines.generate import checked_generation, fitting, refuse_streaming
from grpo_trainer.engines.prompts.routes import PromptRoutes
from grpo_trainer.errors import Refused
from grpo_trainer.net.routes import Route
from grpo_trainer.wire.generation import Completion, Generation, Sampling, Tokenized, TokenLogprobs
from grpo_trainer.wire.images import images_in
from grpo_trainer.wire.limits import SAMPLES_A_REQUEST

Json = dict[str, Any]

# Other unknown fields are ignored, as vLLM does, since routers add their own. These would change the answer.
_UNSUPPORTED = ("echo", "suffix", "tools", "response_format", "structured_outputs", "bad_words", "allowed_token_ids")


class OpenAiRoutes:
    """OpenAI's routes, for an engine that brings none."""

    def __init__(self, engine: Engine, prompts: PromptRoutes, served_name: str) -> None:
        self._engine = engine
        self._chats = prompts
        self._name = served_name

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/health", self.health),
            Route("GET", "/v1/models", self.models),
            Route("POST", "/tokenize", self.tokenize, Json),
            Route("POST", "/v1/completions", self.completions, Json, cancellable=True),
            Route("POST", "/v1/chat/completions", self.chat_completions, Json, cancellable=True),
        ]

    async def health(self) -> Json:
        return {}

    async def models(self) -> Json:
        model = {"id": self._name, "object": "model", "max_model_len": self._engine.info.max_model_len}
        return {"object": "list", "data": [model]}

    async def tokenize(self, request: Json) -> Tokenized:
        if "messages" in request:
            tokens = self._chat_prompt(request)
        else:
            text, special = msgspec.convert(request.get("prompt"), str), request.get("add_special_tokens", True)
            tokens = self._engine.tokenizer.encode(fitting(self._engine, text), add_special_tokens=bool(special))
        return Tokenized(tokens, len(tokens), self._engine.info.max_model_len)

    async def completions(self, request: Json) -> Json:
        sampling, prompts = self._sampling(request), self._prompts(request.get("prompt"))
        if len(prompts) * sampling.n > SAMPLES_A_REQUEST:
            raise Refused(
                400,
                f"A request may ask for {SAMPLES_A_REQUEST} samples",
                "send fewer prompts, or a lower n",
                code="over_limit",
            )
        generations = await asyncio.gather(*(checked_generation(self._engine, each, sampling) for each in prompts))
        with_ids = request.get("return_token_ids")
        choices = [
            {
                "text": completion.text,
                "logprobs": None if request.get("logprobs") is None else self._completion_logprobs(completion),
                "finish_reason": completion.finish_reason,
                "token_ids": completion.token_ids if with_ids else None,
                "prompt_token_ids": prompt if with_ids else None,
                "prompt_logprobs": self._prompt_logprobs(generation),
            }
            for prompt, generation in zip(prompts, generations, strict=True)
            for completion in generation.completions
        ]
        return self._reply("text_completion", choices, prompts, generations)

    async def chat_completions(self, request: Json) -> Json:
        max_tokens = request.get("max_completion_tokens") or request.get("max_tokens")
        sampling = self._sampling({**request, "max_tokens": max_tokens, "logprobs": request.get("top_logprobs")})
        prompt = self._chat_prompt(request)
        generation = await checked_generation(self._engine, prompt, sampling, images=images_in(request["messages"]))
        with_ids = request.get("return_token_ids")
        choices = [
            {
                "message": {"role": "assistant", "content": completion.text},
                "logprobs": self._chat_logprobs(completion, sampling.logprobs) if request.get("logprobs") else None,
                "finish_reason": completion.finish_reason,
                "token_ids": completion.token_ids if with_ids else None,
            }
            for completion in generation.completions
        ]
        extras = {
            "prompt_token_ids": prompt if with_ids else None,
            "prompt_logprobs": self._prompt_logprobs(generation),
        }
        return self._reply("chat.completion", choices, [prompt], [generation]) | extras

    def _sampling(self, request: Json) -> Sampling:
        refuse_streaming(request)
        if request.get("model") not in (None, self._name):
            raise Refused(404, f"This server holds '{self._name}', not '{request['model']}'.", code="model_differs")
        for name in _UNSUPPORTED:
            if request.get(name):
                raise Refused(
                    400,
                    f"The {self._engine.info.engine} engine does not support '{name}'",
                    "use --engine vllm",
                    code="option_unsupported",
                )
        return Sampling.from_fields({name: request[name] for name in Sampling.__struct_fields__ if name in request})

    def _prompts(self, given: Any) -> list[list[int]]:
        """A prompt is text or token ids, and a request may hold a list of them."""
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts = msgspec.convert(given if several else [given], list[str | list[int]])
        return [self._engine.encode(fitting(self._engine, each)) if isinstance(each, str) else each for each in prompts]

    def _chat_prompt(self, request: Json) -> list[int]:
        messages = msgspec.convert(request.get("messages"), list[Json])
        options = msgspec.convert(request.get("chat_template_kwargs") or {}, Json)
        options |= {"tools": request["tools"]} if request.get("tools") else {}
        # Either may also come among the variables, which go to `apply_chat_template` in vLLM.
        source, continued = (
            options.pop(name, request.get(name)) for name in ("chat_template", "continue_final_message")
        )
        how = {"generation_prompt": bool(request.get("add_generation_prompt", True)), "continued": bool(continued)}
        return self._chats.encode(messages, options, msgspec.convert(source, str | None), **how).ids

    def _reply(self, kind: str, choices: list[Json], prompts: list[list[int]], generations: list[Generation]) -> Json:
        read = sum(map(len, prompts))
        written = sum(len(each.token_ids) for generation in generations for each in generation.completions)
        return {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self._name,
            "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    def _completion_logprobs(self, completion: Completion) -> Json:
        pieces = [self._engine.decode([token]) for token in completion.token_ids]
        return {
            "tokens": pieces,
            "token_logprobs": [next(iter(position.values())) for position in completion.logprobs],
            "top_logprobs": [
                {self._engine.decode([token]): value for token, value in position.items()}
                for position in completion.logprobs
            ],
            "text_offset": [0, *accumulate(map(len, pieces[:-1]))],
        }

    def _chat_logprobs(self, completion: Completion, top_count: int) -> Json:
        def entry(token: int, position: TokenLogprobs) -> Json:
            piece = self._engine.decode([token])
            return {"token": piece, "logprob": position[token], "bytes": list(piece.encode())}

        content = []
        for token, position in zip(completion.token_ids, completion.logprobs, strict=True):
            likeliest = sorted(position, key=position.__getitem__, reverse=True)[:top_count]
            content.append(entry(token, position) | {"top_logprobs": [entry(each, position) for each in likeliest]})
        return {"content": content}

    def _prompt_logprobs(self, generation: Generation) -> list[Any] | None:
        return generation.prompt_logprobs and [
            position and {token: {"logprob": value} for token, value in position.items()}
            for position in generation.prompt_logprobs
        ]
