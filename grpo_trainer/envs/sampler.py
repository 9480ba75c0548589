"""An environment's client of the inference server."""

import asyncio
from collections.abc import Sequence
from typing import Any

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.prompts import Prompts
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.net.connections import most_requests
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.images import Image
from grpo_trainer.wire.weights import WeightVersion

# Graders and tools get tags such as <think>, even where they are special tokens.
_TEXT_SETTINGS = {"skip_special_tokens": False, "include_stop_str_in_output": True, "omit_end_of_turn": True}


class Sampler:
    """An environment's calls to the inference server."""

    def __init__(self, server: AsyncClient, options: TaskOptions) -> None:
        self._server, self.options = server, options
        self._slots = asyncio.Semaphore(most_requests())
        self.prompts = Prompts(self._call, options)
        self.settings = {name: getattr(options.sampling, name) for name in ("temperature", "top_p", "top_k")}
        self.oldest_version: WeightVersion | None = None
        """A server with older weights, or another trainer's, is told not to answer."""

    async def generate(
        self, tokens: list[int], limit: int, settings: dict[str, Any], images: Sequence[Image] = ()
    ) -> GenerateReply:
        """Sample after these ids, up to `limit` tokens in all."""
        max_tokens = min(self.options.sampling.max_new_tokens, limit - len(tokens))
        request = {"prompt": {"prompt_token_ids": tokens}, "max_tokens": max_tokens, **settings, **_TEXT_SETTINGS}
        request |= {"images": [each.url for each in images]} if images else {}
        return await self._call("/generate", request | {"oldest_version": self.oldest_version}, GenerateReply)

    async def _call(self, path: str, body: Any, reply_type: Any) -> Any:
        async with self._slots:
            return await self._server.call("POST", path, body, reply_type)
