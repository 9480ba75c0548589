"""SGLang behind our engine interface. It runs in the server's front end, on SGLang's tokenizer manager."""

import asyncio
import json
import random
from typing import Any

import msgspec
from fastapi import HTTPException
from sglang.srt.managers.io_struct import (
    ContinueGenerationReqInput,
    GenerateReqInput,
    PauseGenerationReqInput,
    RpcReqInput,
    UpdateWeightVersionReqInput,
)

from grpo_trainer.base.devices import dtype_name
from grpo_trainer.base.model_files import canonical_name
from grpo_trainer.bridge.server.adapters import Adapter, Adapters
from grpo_trainer.bridge.server.worker import Workers
from grpo_trainer.engines.sglang import CANNOT_SLEEP
from grpo_trainer.engines.sglang.adapters import lora_id
from grpo_trainer.engines.sglang.sampler import sampling_params
from grpo_trainer.errors import Refused, Unsupported
from grpo_trainer.wire.generation import LOGPROB_FLOOR, Completion, Generation, Sampling, TokenLogprobs
from grpo_trainer.wire.images import Image
from grpo_trainer.wire.weights import ModelInfo, WeightVersion

Json = dict[str, Any]


class SglangEngine:
    """SGLang behind our engine interface."""

    processor = None

    def __init__(self, manager: Any, model_name: str) -> None:
        self._manager = manager
        self.tokenizer = manager.tokenizer
        self.workers = Workers(self._call_workers)
        self.adapters = Adapters(self.workers)
        self._versions: dict[str, WeightVersion] = {}
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        config, args = manager.model_config, manager.server_args
        self.info = ModelInfo(
            "sglang",
            canonical_name(model_name),
            dtype_name(config.dtype),
            config.vocab_size,
            manager.max_req_len,
            config.quantization,
            args.max_lora_rank if args.enable_lora else 0,
            None if args.device == "cpu" else args.mem_fraction_static,
        )

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids)

    async def generate(self, prompt: list[int], sampling: Sampling, images: tuple[Image, ...] = ()) -> Generation:
        if sampling.ignore_eos and sampling.stop_token_ids:
            raise Refused(
                400,
                "Under ignore_eos, SGLang ignores stop_token_ids too",
                "send only one of them",
                code="flags_conflict",
            )
        await self._unpaused.wait()  # A pause retires the adapter, and the next version may bring one.
        seeds = random.Random(sampling.seed)
        unscored = msgspec.structs.replace(sampling, prompt_logprobs=None)
        with self.adapters.lease() as adapter:
            samples = [
                asyncio.create_task(self._sample(prompt, unscored if at else sampling, seeds.getrandbits(63), adapter))
                for at in range(sampling.n)
            ]
            try:
                outputs = await asyncio.gather(*samples)
            finally:
                for each in samples:  # SGLang aborts a request whose caller is cancelled.
                    each.cancel()

        completions = [self._completion(each, sampling) for each in outputs]
        generation = Generation(completions, self._version_of(outputs, adapter))
        if sampling.prompt_logprobs is not None:
            scored = _logprobs(outputs[0]["meta_info"], "input", sampling.prompt_logprobs, start=1)
            generation.prompt_logprobs = [None, *scored]
        return generation

    async def pause(self) -> None:
        self._unpaused.clear()
        # "retract" sends the running requests back to the queue with their tokens, so that no cache is in use.
        await self._manager.pause_generation(PauseGenerationReqInput(mode="retract"))
        # A pause has no reply, but the workers take their messages in order.
        if not (await self._manager.flush_cache()).success:
            raise Refused(500, "SGLang would not forget its cache", "see the log of grpo-serve", code="engine_failed")

    async def resume(self, version: WeightVersion | None) -> None:
        if version:
            self._versions[label := str(len(self._versions))] = version
            await self._manager.update_weight_version(
                UpdateWeightVersionReqInput(new_version=label, abort_all_requests=False)
            )
        await self._manager.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))
        self._unpaused.set()

    def require_sleep(self) -> None:
        raise Unsupported(*CANNOT_SLEEP, code="cannot_sleep")

    async def sleep(self, level: int) -> None:
        self.require_sleep()

    async def wake_weights(self) -> None:
        self.require_sleep()

    async def _call_workers(self, method: str, arguments: str) -> list[str]:
        # Shielded, or the reply to a cancelled call would be taken for the next one's.
        call = self._manager.rpc_communicator(RpcReqInput(method=method, parameters={"arguments": arguments}))
        [reply] = await asyncio.shield(call)
        return json.loads(reply.message)

    async def _sample(self, prompt: list[int], sampling: Sampling, seed: int, adapter: Adapter | None) -> Json:
        request = GenerateReqInput(
            input_ids=list(prompt),
            sampling_params=sampling_params(sampling, seed),
            return_logprob=True,
            logprob_start_len=-1 if sampling.prompt_logprobs is None else 0,
            top_logprobs_num=max(sampling.logprobs, sampling.prompt_logprobs or 0),
            lora_id=adapter and lora_id(adapter.number),
        )
        try:
            [output] = [each async for each in self._manager.generate_request(request)]
        except ValueError as error:
            raise Refused(400, f"SGLang refuses the request: {error}", code="request_invalid") from None
        except HTTPException as error:
            raise Refused(
                error.status_code, f"SGLang ended the request: {error.detail}", code="engine_failed"
            ) from None
        return output

    def _version_of(self, outputs: list[Json], adapter: Adapter | None) -> WeightVersion | None:
        """The labels count up. SGLang's own, which is no number, stands until a trainer attaches."""
        if adapter and adapter.version:
            return adapter.version
        labels = [each["meta_info"]["weight_versions"][0]["version"] for each in outputs]
        return self._versions[min(labels, key=int)] if all(each in self._versions for each in labels) else None

    def _completion(self, output: Json, sampling: Sampling) -> Completion:
        ids, end = list(output["output_ids"]), output["meta_info"]["finish_reason"]
        if end["type"] not in ("stop", "length"):
            raise Refused(503, f"SGLang ended the request early ({end['type']})", "send it again", code="engine_failed")
        # SGLang's own text has token 0 in the place of each id that the tokenizer lacks.
        stop, keep = end.get("matched"), sampling.include_stop_str_in_output
        shown = ids[:-1] if isinstance(stop, int) and not keep else ids
        text = self.tokenizer.decode(shown, skip_special_tokens=sampling.skip_special_tokens)
        if isinstance(stop, str):
            before, found, _ = text.partition(stop)
            text = before + found * keep
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # A character whose last bytes were never sampled.
        return Completion(ids, _logprobs(output["meta_info"], "output", sampling.logprobs), text, end["type"])


def _logprobs(meta: Json, side: str, top_count: int, start: int = 0) -> list[TokenLogprobs]:
    """SGLang gives each as (log-prob, token id, text)."""
    tokens = meta[f"{side}_token_logprobs"][start:]
    likeliest = meta[f"{side}_top_logprobs"][start:] if top_count else [[]] * len(tokens)
    return [
        {token: max(value, LOGPROB_FLOOR) for value, token, _ in (own, *others[:top_count])}
        for own, others in zip(tokens, likeliest, strict=True)
    ]
