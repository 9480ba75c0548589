"""vLLM behind our engine interface. It runs in the server's front end."""

import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import msgspec
from vllm import SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError

from grpo_trainer.bridge.memory import dtype_name
from grpo_trainer.errors import Refused, Unsupported, UserError
from grpo_trainer.models.files import canonical_name
from grpo_trainer.serving.adapters import Adapter, Adapters
from grpo_trainer.serving.workers import Workers
from grpo_trainer.wire.generation import LOGPROB_FLOOR, Completion, Generation, Sampling, TokenLogprobs
from grpo_trainer.wire.weights import ModelInfo, WeightVersion
from vllm_patching.launch import CANNOT_SLEEP, installed_version, unadaptable_layers
from vllm_patching.model import lora_request

FIRST_PRIORITY = -(2**63)
"""vLLM takes the lowest first, and a caller of its OpenAI routes may give a priority too."""


class VllmEngine:
    info: ModelInfo

    def __init__(self) -> None:
        self.workers = Workers(lambda *call: self._client.collective_rpc("grpo_answer", args=call))
        self.adapters = Adapters(self.workers)
        self._cache_asleep = False

    def connect(self, client: Any, model_name: str) -> None:
        """vLLM asks for the routes first, and hands over its engine client afterwards."""
        self._client = client
        self._tokenizer = client.renderer.get_tokenizer()
        config, lora = client.model_config, client.vllm_config.lora_config
        self.info = ModelInfo(
            "vllm",
            canonical_name(model_name),
            dtype_name(config.dtype),
            config.get_vocab_size(),
            config.max_model_len,
            config.quantization,
            lora.max_lora_rank if lora else 0,
            None if current_platform.is_cpu() else client.vllm_config.cache_config.gpu_memory_utilization,
            unadaptable_layers(installed_version(), config.use_mla),
        )
        # Each of vLLM's routes generates through this method, so here the served name comes to mean the adapter.
        self._stream, client.generate = client.generate, self._stream_from_policy

    async def _stream_from_policy(
        self, *arguments: Any, lora_request: Any = None, **options: Any
    ) -> AsyncIterator[Any]:
        with self.adapters.lease() as adapter:
            stream = self._stream(*arguments, lora_request=lora_request or _request_for(adapter), **options)
            async with aclosing(stream):
                async for output in stream:
                    yield output

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids)

    async def generate(self, prompt: list[int], sampling: Sampling) -> Generation:
        return await self._generate(prompt, sampling, priority=0)

    async def generate_first(self, prompt: list[int], sampling: Sampling) -> Generation:
        return await self._generate(prompt, sampling, priority=FIRST_PRIORITY)

    async def _generate(self, prompt: list[int], sampling: Sampling, priority: int) -> Generation:
        fields = msgspec.structs.asdict(sampling) | {"logit_bias": sampling.logit_bias or None}
        try:
            params = SamplingParams(**fields, output_kind=RequestOutputKind.FINAL_ONLY, flat_logprobs=True)
            if hasattr(params, "_detokenize_logprobs"):  # From 0.35. We never read a log-prob's text.
                params._detokenize_logprobs = False
            with self.adapters.lease() as adapter:
                stream = self._stream(
                    tokens_input(prompt),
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
        generation = Generation(completions, adapter.version if adapter else _oldest(labels))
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
