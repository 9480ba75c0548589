"""vLLM's front end: vLLM behind our engine interface, and the plugin that adds our routes to its app."""

import asyncio
import logging
import uuid
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers, State
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from vllm import SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError

from grpo_trainer.base.devices import dtype_name
from grpo_trainer.base.model_files import canonical_name
from grpo_trainer.bridge.server.adapters import Adapter, Adapters
from grpo_trainer.bridge.server.start import load_start
from grpo_trainer.bridge.server.updates import WeightUpdates
from grpo_trainer.bridge.server.worker import Workers
from grpo_trainer.engines.generate import generate_route, score_probe
from grpo_trainer.engines.prompts.routes import PromptRoutes
from grpo_trainer.errors import Refused, Unsupported, UserError
from grpo_trainer.net.guard import check_caller
from grpo_trainer.net.routes import Route, error_body, too_large
from grpo_trainer.net.token import token_demanded_on
from grpo_trainer.net.waiting import RETRY_SECONDS
from grpo_trainer.wire.generation import LOGPROB_FLOOR, Completion, Generation, Sampling, TokenLogprobs
from grpo_trainer.wire.images import Image
from grpo_trainer.wire.limits import BODY_BYTES
from grpo_trainer.wire.weights import ModelInfo, WeightVersion
from vllm_patching.adapters import lora_request
from vllm_patching.four_bit import served_four_bit_kind
from vllm_patching.images import prompt_with_images
from vllm_patching.liveness import end_with_engine
from vllm_patching.versions import CANNOT_SLEEP, PLUGIN_NAME, unadaptable_layers

log = logging.getLogger(__name__)


FIRST_PRIORITY = -(2**63)
"""vLLM takes the lowest first, and a caller of its OpenAI routes may give a priority too."""


class VllmEngine:
    """vLLM behind our engine interface."""

    info: ModelInfo
    processor: Any = None

    def __init__(self) -> None:
        self.workers = Workers(lambda *call: self._client.collective_rpc("grpo_answer", args=call))
        self.adapters = Adapters(self.workers)
        self._cache_asleep = False

    def connect(self, client: Any, model_name: str) -> None:
        """vLLM asks for the routes first, and hands over its engine client afterwards."""
        self._client = client
        self.tokenizer = client.renderer.get_tokenizer()
        config, lora = client.model_config, client.vllm_config.lora_config
        if not isinstance(self.tokenizer, PreTrainedTokenizerBase):  # Mistral's own has no chat template.
            self.tokenizer = AutoTokenizer.from_pretrained(config.tokenizer, mistral_format=False)
        self.info = ModelInfo(
            "vllm",
            canonical_name(model_name),
            dtype_name(config.dtype),
            config.get_vocab_size(),
            config.max_model_len,
            served_four_bit_kind(config) or config.quantization,
            lora.max_lora_rank if lora else 0,
            None if current_platform.is_cpu() else client.vllm_config.cache_config.gpu_memory_utilization,
            unadaptable_layers(config.use_mla, getattr(config.hf_text_config, "attention_k_eq_v", False)),
        )
        # Each of vLLM's routes generates through this method, so here the served name comes to mean the adapter.
        self._stream, client.generate = client.generate, self._stream_from_policy

    def take_images(self, image_size: int | None) -> None:
        from grpo_trainer.model.processor import processor_for

        config = self._client.model_config
        if config.is_mm_prefix_lm and current_platform.is_cpu():
            cause = "On a CPU, vLLM does not let this model's image tokens attend to each other in both directions"
            raise Unsupported(cause, "use --engine transformers", code="images_unsupported")
        self.processor = processor_for(config.model, image_size, config.trust_remote_code)
        self.info = msgspec.structs.replace(self.info, images=True, image_size=image_size)

    async def _stream_from_policy(
        self, *arguments: Any, lora_request: Any = None, **options: Any
    ) -> AsyncIterator[Any]:
        with self.adapters.lease() as adapter:
            stream = self._stream(*arguments, lora_request=lora_request or _request_for(adapter), **options)
            async with aclosing(stream):
                async for output in stream:
                    yield output

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=False)

    async def generate(self, prompt: list[int], sampling: Sampling, images: tuple[Image, ...] = ()) -> Generation:
        return await self._generate(prompt, sampling, images, priority=0)

    async def generate_first(self, prompt: list[int], sampling: Sampling, images: tuple[Image, ...] = ()) -> Generation:
        return await self._generate(prompt, sampling, images, priority=FIRST_PRIORITY)

    async def _generate(
        self, prompt: list[int], sampling: Sampling, images: tuple[Image, ...], priority: int
    ) -> Generation:
        fields = msgspec.structs.asdict(sampling) | {"logit_bias": sampling.logit_bias or None}
        try:
            params = SamplingParams(**fields, output_kind=RequestOutputKind.FINAL_ONLY, flat_logprobs=True)
            if hasattr(params, "_detokenize_logprobs"):  # From 0.35. We never read a log-prob's text.
                params._detokenize_logprobs = False
            renderer, given = self._client.renderer, tokens_input(prompt)
            if images:
                given = await prompt_with_images(renderer, self.processor, prompt, images)
            with self.adapters.lease() as adapter:
                stream = self._stream(
                    given,
                    params,
                    uuid.uuid4().hex,
                    lora_request=_request_for(adapter),
                    priority=priority,
                )
                *_, output = [each async for each in stream]
        except EngineDeadError:
            raise Refused(
                503, "vLLM's engine has stopped", "send the request again once it is back", code="engine_failed"
            ) from None
        except (VLLMClientError, ValueError) as error:
            raise Refused(400, str(error), code="request_invalid") from None

        completions = []
        for each in sorted(output.outputs, key=lambda each: each.index):
            if each.finish_reason not in ("stop", "length"):
                raise Refused(
                    503, f"vLLM ended the request early ({each.finish_reason})", "send it again", code="engine_failed"
                )
            ids = list(each.token_ids)
            logprobs = [_logprobs(token, at) for token, at in zip(ids, each.logprobs, strict=True)]
            completions.append(Completion(ids, logprobs, each.text, each.finish_reason))
        labels = [each.weight_versions[0].version for each in output.outputs]
        generation = Generation(completions, (adapter and adapter.version) or _oldest(labels))
        if sampling.prompt_logprobs is not None:
            scored = zip(prompt, output.prompt_logprobs, strict=True)
            generation.prompt_logprobs = [_logprobs(token, at) if at else None for token, at in scored]
        return generation

    async def pause(self) -> None:
        # "keep" freezes the requests in flight; clearing the cache preempts them, and raises if a block survives.
        await self._client.pause_generation(mode="keep", clear_cache=True)

    async def resume(self, version: WeightVersion | None) -> None:
        if version:
            await self._client.update_weight_version(msgspec.json.encode(version).decode())
        if self._cache_asleep:  # Only now, as vLLM goes on as soon as it is wholly awake.
            await self._client.wake_up(["kv_cache"])
            self._cache_asleep = False
        await self._client.resume_generation()

    def require_sleep(self) -> None:
        if current_platform.is_cpu():
            raise Unsupported(*CANNOT_SLEEP, code="cannot_sleep")
        if not self._client.model_config.enable_sleep_mode:
            raise UserError("This vLLM server cannot sleep", "start it with --enable-sleep-mode", code="cannot_sleep")

    async def sleep(self, level: int) -> None:
        await self._client.sleep(level, "keep")
        self._cache_asleep = True

    async def wake_weights(self) -> None:
        await self._client.wake_up(["weights"])


def _request_for(adapter: Adapter | None) -> Any:
    return adapter and lora_request(adapter.number, adapter.folder)


def _logprobs(token: int, position: dict[int, Any]) -> TokenLogprobs:
    return {each: max(position[each].logprob, LOGPROB_FLOOR) for each in (token, *position)}


def _oldest(labels: list[str]) -> WeightVersion | None:
    """vLLM's own label, "default", stands until a trainer attaches."""
    if "default" in labels:
        return None
    versions = [msgspec.json.decode(label, type=WeightVersion) for label in labels]
    # Choices are scheduled in order, so if they span two attempts, the first choice has the earlier one.
    return min((each for each in versions if each.attempt == versions[0].attempt), key=lambda each: each.number)


class EndpointPlugin:
    """The plugin by which vLLM mounts our routes."""

    name = PLUGIN_NAME
    required_tasks = ("generate",)

    def __init__(self) -> None:
        self._engine = VllmEngine()
        self._updates = WeightUpdates(self._engine, partial(score_probe, self._engine))
        self._prompts = PromptRoutes(self._engine)
        self._token: str | None = None

    def attach_router(self, app: FastAPI) -> None:
        for route in (generate_route(self._engine), *self._prompts.routes(), *self._updates.routes()):
            app.add_api_route(route.path, _endpoint(route), methods=[route.method])
        app.add_middleware(_Gate, updates=self._updates, token=lambda: self._token)

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        """vLLM calls this before it listens. `launch.serve` has added the settings of ours to `args`."""
        self._token = token_demanded_on(args.host, args.grpo_trusted_network)
        end_with_engine(engine_client)
        self._engine.connect(engine_client, args.grpo_model)
        if args.grpo_images:
            self._engine.take_images(args.grpo_image_size)
        self._prompts.start(args.grpo_model, args.grpo_template, args.default_chat_template_kwargs or {})
        log.info("the patches to vLLM are in place")
        await load_start(self._engine, args.grpo_model, args.trust_remote_code)
        await self._updates.start(args.grpo_awaits_trainer)
        self._announcing = asyncio.create_task(_announce(args.host, args.port))


async def _announce(host: str, port: int) -> None:
    """Log a ready line once the port takes connections. Uvicorn logs none for a socket that is handed to it."""
    while True:
        with suppress(OSError):
            _, connection = await asyncio.open_connection(host, port)
            connection.close()
            return log.info("ready: Uvicorn running on http://%s:%d", host, port)
        await asyncio.sleep(RETRY_SECONDS)


class _Gate:
    def __init__(self, app: ASGIApp, updates: WeightUpdates, token: Callable[[], str | None]) -> None:
        self._token = token
        self._app = app
        self._updates = updates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Before every route, vLLM's own too."""
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, begun = Headers(scope=scope), False

        async def watched_send(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            check_caller(scope["path"], headers, (scope.get("server") or ["127.0.0.1"])[0], self._token())
            if "transfer-encoding" in headers:
                raise Refused(
                    411, "Send a Content-Length, by which the body's size is checked.", code="request_invalid"
                )
            if int(headers.get("content-length", 0)) > BODY_BYTES:
                raise too_large()
            await self._updates.unless_torn(scope["path"], lambda: self._app(scope, receive, watched_send))
        except Refused as error:
            if not begun:
                await _json_response(error.status, error_body(error))(scope, receive, send)


def _endpoint(route: Route) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        answer = asyncio.ensure_future(route.answer(await request.body(), request.query_params))
        hang_up = asyncio.ensure_future(request.receive())  # After the body, the only message left is a disconnect.
        try:
            await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
            return _json_response(*answer.result()) if answer.done() else Response(status_code=499)
        finally:
            answer.cancel()
            hang_up.cancel()

    return endpoint


def _json_response(status: int, body: bytes) -> Response:
    return Response(body, status, media_type="application/json")
