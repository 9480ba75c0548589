"""The servers behind a router, and which of them may answer."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import msgspec

from grpo_trainer.errors import Refused
from grpo_trainer.net.replies import request_headers
from grpo_trainer.net.waiting import cause_of
from grpo_trainer.wire.weights import WEIGHTS_PATH, ServerInfo

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
SILENCE_SECONDS = 30.0

Reply = tuple[int, bytes]


@dataclass(eq=False)
class Backend:
    url: str
    info: ServerInfo | None = None
    """None unless it is healthy."""
    trouble: str = "it has not answered yet"
    answered: int = 0
    """Requests for tokens."""
    requests: set[asyncio.Task[Reply]] = field(default_factory=set)


class Backends:
    def __init__(self, session: aiohttp.ClientSession, urls: list[str]) -> None:
        self._session = session
        self._trained = False
        self.all = [Backend(url) for url in urls]

    def fit(self) -> list[Backend]:
        """One that the trainer has dropped, or has yet to find, holds old weights."""
        healthy = {each: each.info for each in self.all if each.info}
        attached = [each for each, info in healthy.items() if info.attached]
        return attached or [each for each, info in healthy.items() if info.weight_version or not self._trained]

    def require_fit(self) -> list[Backend]:
        if not (fit := self.fit()):
            raise Refused(
                503,
                f"No server can answer ({'; '.join(f'{each.url}: {each.trouble}' for each in self.all)}).",
                code="no_server",
            )
        return fit

    async def send(self, backend: Backend, method: str, path: str, body: bytes | None) -> Reply:
        """It is given up as soon as the server is found unwell."""
        backend.requests.add(task := asyncio.create_task(self._exchange(backend, method, path, body)))
        try:
            await asyncio.wait([task])
            if task.cancelled():
                raise Refused(
                    503,
                    f"{backend.url} stopped serving ({backend.trouble})",
                    "send the request again",
                    code="no_server",
                )
            return task.result()
        except aiohttp.ClientError as error:
            raise Refused(
                503,
                f"{backend.url} did not answer ({cause_of(error)})",
                "send the request again",
                code="peer_unreachable",
            ) from None
        finally:
            backend.requests.discard(task)
            task.cancel()

    async def watch(self, backend: Backend) -> None:
        while True:
            was_well, backend.info = backend.info is not None, await self._examine(backend)
            self._trained |= bool(backend.info and backend.info.weight_version)
            if was_well and not backend.info:
                log.warning("%s gets no more requests: %s", backend.url, backend.trouble)
                for task in backend.requests:
                    task.cancel()
            elif backend.info and not was_well:
                log.info("%s is up", backend.url)
            await asyncio.sleep(POLL_SECONDS)

    async def _examine(self, backend: Backend) -> ServerInfo | None:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                for path in ("/health", WEIGHTS_PATH):
                    status, body = await self._exchange(backend, "GET", path, None)
                    if status != 200:
                        backend.trouble = f"{path} answers {status}"
                        return None
            with suppress(msgspec.MsgspecError):
                backend.trouble = "it waits for the trainer's weights"
                return msgspec.json.decode(body, type=ServerInfo)
            backend.trouble = "it is no grpo-serve"
        except (aiohttp.ClientError, TimeoutError) as error:
            backend.trouble = cause_of(error) if str(error) else f"it was silent for {SILENCE_SECONDS:g} s"
        return None

    async def _exchange(self, backend: Backend, method: str, path: str, body: bytes | None) -> Reply:
        async with self._session.request(method, backend.url + path, data=body, headers=request_headers()) as reply:
            return reply.status, await reply.read()
