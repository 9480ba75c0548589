"""vLLM behind our engine interface. It runs in the server's front end."""

import uuid
from typing import Any

import msgspec
from vllm import SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from grpo_trainer.bridge.memory import dtype_name
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.model_files import canonical_name
from grpo_trainer.wire.generation import LOGPROB_FLOOR, Completion, Generation, Sampling, TokenLogprobs
from grpo_trainer.wire.weights import Manifest, ModelInfo, Sentinels, WeightVersion


class VllmEngine:
    info: ModelInfo

    def connect(self, client: Any, model_name: str) -> None:
        """vLLM asks for the routes first, and hands over its engine client afterwards."""
        self._client = client
        self._tokenizer = client.renderer.get_tokenizer()
        config = client.model_config
        self.info = ModelInfo(
            "vllm", canonical_name(model_name), dtype_name(config.dtype), config.get_vocab_size(), config.max_model_len
        )

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids)

    async def generate(self, prompt: list[int], sampling: Sampling) -> Generation:
        fields = msgspec.structs.asdict(sampling) | {"logit_bias": sampling.logit_bias or None}
        try:
            params = SamplingParams(**fields, output_kind=RequestOutputKind.FINAL_ONLY)
            *_, output = [each async for each in self._client.generate(tokens_input(prompt), params, uuid.uuid4().hex)]
        except (VLLMClientError, ValueError) as error:
            raise Refused(400, str(error)) from None

        completions = []
        for each in sorted(output.outputs, key=lambda each: each.index):
            if each.finish_reason not in ("stop", "length"):
                raise Refused(503, f"vLLM ended the request early ({each.finish_reason}); send it again.")
            ids = list(each.token_ids)
            logprobs = [_logprobs(token, at) for token, at in zip(ids, each.logprobs, strict=True)]
            completions.append(Completion(ids, logprobs, each.text, each.finish_reason))
        generation = Generation(completions, _oldest([each.weight_versions[0].version for each in output.outputs]))
        if sampling.prompt_logprobs is not None:
            scored = zip(prompt, output.prompt_logprobs, strict=True)
            generation.prompt_logprobs = [at and _logprobs(token, at) for token, at in scored]
        return generation

    async def pause(self) -> None:
        # "keep" freezes the requests in flight; clearing the cache preempts them, and raises if a block survives.
        await self._client.pause_generation(mode="keep", clear_cache=True)

    async def resume(self, version: WeightVersion) -> None:
        await self._client.update_weight_version(msgspec.json.encode(version).decode())
        await self._client.resume_generation()

    async def export_weights(self) -> Manifest:
        return await self._ask_worker("grpo_export", Manifest)

    async def read_sentinels(self) -> Sentinels:
        return await self._ask_worker("grpo_sentinels", Sentinels)

    async def _ask_worker(self, method: str, reply_type: Any) -> Any:
        reply, *_ = await self._client.collective_rpc(method)
        if "refusal" in reply:
            raise UserError(reply["refusal"])
        return msgspec.convert(reply["value"], reply_type)


def _logprobs(token: int, position: dict[int, Any]) -> TokenLogprobs:
    return {each: max(position[each].logprob, LOGPROB_FLOOR) for each in (token, *position)}


def _oldest(labels: list[str]) -> WeightVersion | None:
    """vLLM's own label, "default", stands until a trainer attaches."""
    if "default" in labels:
        return None
    versions = [msgspec.json.decode(label, type=WeightVersion) for label in labels]
    # Choices are scheduled in order, so if they span two attempts, the first choice has the earlier one.
    return min((each for each in versions if each.attempt == versions[0].attempt), key=lambda each: each.number)
