"""A teacher at a URL: a grpo-serve, or a grpo-router over several, which scores each sample as a prompt."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
import msgspec
import numpy as np

from grpo_trainer.base.threads import in_background
from grpo_trainer.errors import Refused, UserError, first_error
from grpo_trainer.net.async_client import open_session
from grpo_trainer.net.replies import read_reply, request_headers
from grpo_trainer.net.routes import JSON
from grpo_trainer.net.waiting import RETRY_SECONDS, Patience, Waiting, cause_of
from grpo_trainer.wire.episodes import Floats, Sample
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.prompts import VOCABULARY_PATH
from grpo_trainer.wire.weights import WEIGHTS_PATH, ServerInfo

REQUESTS_AT_ONCE = 32
Result = TypeVar("Result")


class ServedTeacher:
    """It outwaits a server that is starting or restarting, for `patience_seconds`, and refuses one that changes."""

    def __init__(self, url: str, patience_seconds: float) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._peer, self._patience = f"the teacher at {self._url}", Patience(patience_seconds)
        self._headers = {"Content-Type": JSON}
        info = self._run(self._info)
        self.served, self._version = info.served, info.weight_version

    def vocabulary(self) -> dict[str, int]:
        """The id of each token of its tokenizer."""
        return self._run(lambda session: self._ask(session, "GET", VOCABULARY_PATH, None, dict[str, int]))

    def logprobs(self, samples: list[Sample]) -> list[Floats]:
        """The log-probs of each sample's trained tokens. Equal sequences are asked for once."""
        if other := next((sample.temperature for sample in samples if sample.temperature != 1), None):
            raise UserError(
                f"A group was sampled at the temperature {other:g}, and {self._peer} scores only at 1",
                "sample at --temperature 1, or give --teacher the model itself",
                code="flags_conflict",
            )
        sequences = {(sample.tokens.tobytes(), sample.images): sample for sample in samples}
        scored = self._run(lambda session: self._score_all(session, list(sequences.values())))
        by_sequence = dict(zip(sequences, scored, strict=True))
        return [by_sequence[sample.tokens.tobytes(), sample.images][sample.positions - 1] for sample in samples]

    def _run(self, work: Callable[[aiohttp.ClientSession], Awaitable[Result]]) -> Result:
        """In a thread of its own, as the caller's may have an event loop running, and must stay open to signals."""

        async def in_session() -> Result:
            async with open_session() as session:
                return await work(session)

        with first_error():
            return in_background(lambda: asyncio.run(in_session())).result()

    async def _score_all(self, session: aiohttp.ClientSession, samples: list[Sample]) -> list[Floats]:
        slots = asyncio.Semaphore(REQUESTS_AT_ONCE)

        async def score(sample: Sample) -> Floats:
            async with slots:
                request = {"prompt": (ids := sample.tokens.tolist()), "max_tokens": 1, "prompt_logprobs": 0}
                request |= {"images": [each.url for each in sample.images]} if sample.images else {}
                reply = await self._ask(session, "POST", "/generate", request, GenerateReply)
            return np.array([at[token] for token, at in zip(ids[1:], reply.prompt_logprobs[1:], strict=True)])

        await self._require_unchanged(session)  # One call waits for a server that is away, and not every request.
        async with asyncio.TaskGroup() as tasks:
            scoring = [tasks.create_task(score(sample)) for sample in samples]
        await self._require_unchanged(session)
        return [each.result() for each in scoring]

    async def _require_unchanged(self, session: aiohttp.ClientSession) -> None:
        info = await self._info(session)
        if (info.served.model, info.weight_version) != (self.served.model, self._version):
            raise UserError(
                f"The weights of {self._peer} are not those that it had at the start; it serves {info.served.model}",
                "serve the teacher again, or pass --resume to go on with these",
                code="teacher_changed",
            )

    async def _info(self, session: aiohttp.ClientSession) -> ServerInfo:
        info: ServerInfo = await self._ask(session, "GET", WEIGHTS_PATH, None, ServerInfo)
        if info.attached:
            raise UserError(
                f"A trainer is attached to {self._peer}, so it is a student, whose weights change",
                "start a grpo-serve for the teacher alone, or give --teacher a model",
                code="teacher_in_training",
            )
        return info

    async def _ask(self, session: aiohttp.ClientSession, method: str, path: str, body: Any, reply_type: Any) -> Any:
        waiting, data = Waiting(self._patience), None if body is None else msgspec.json.encode(body)
        while True:
            try:
                async with (
                    asyncio.timeout(self._patience.limit_seconds),
                    session.request(method, self._url + path, data=data, headers=self._headers) as reply,
                ):
                    status, content = reply.status, await reply.read()
                if status == 401 and _is_a_role(content) and self._headers != request_headers():
                    self._headers = request_headers()  # Only now, so that a mistaken URL never gets the token.
                    continue
                if status == 404 or (status == 401 and not _is_a_role(content)):
                    raise UserError(
                        f"What answers as {self._peer} is no grpo-serve of this release (HTTP {status} for {path})",
                        "serve the teacher with grpo-serve --model MODEL",
                        code="wrong_peer",
                    )
                return read_reply(self._peer, path, status, content, reply_type)
            except (aiohttp.ClientError, TimeoutError) as error:
                waiting.say(f"{self._peer} to answer ({cause_of(error)})", news=True)
            except Refused as error:
                if error.status != 503:
                    raise
                waiting.say(f"{self._peer}, which says: {error}", news=True)
            await asyncio.sleep(RETRY_SECONDS)


def _is_a_role(refusal: bytes) -> bool:
    with suppress(msgspec.DecodeError, KeyError, TypeError):
        return bool(msgspec.json.decode(refusal)["error"]["code"] == "token_refused")
    return False
