"""grpo-router: one address for several servers. It has the routes that read a server, and none that change one."""

import asyncio
import hashlib
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import aiohttp
import msgspec

from grpo_trainer.base.signals import until_signalled
from grpo_trainer.config.roles import RouterConfig
from grpo_trainer.errors import Refused, first_error
from grpo_trainer.net.async_client import open_session
from grpo_trainer.net.ports import LOOPBACK, listen
from grpo_trainer.net.replies import read_reply, request_headers
from grpo_trainer.net.routes import Route
from grpo_trainer.net.server import build_app, listening
from grpo_trainer.net.waiting import cause_of
from grpo_trainer.wire.prompts import CHECK_PATH, PROMPT_PATH, REPLY_PATH, TEMPLATE_PATH, VOCABULARY_PATH
from grpo_trainer.wire.weights import WEIGHTS_PATH, ServerInfo

log = logging.getLogger(__name__)


POLL_SECONDS = 0.5
SILENCE_SECONDS = 30.0

Reply = tuple[int, bytes]
Json = dict[str, Any]
PREFIX_LENGTH = 512
"""How many of a prompt's tokens, or characters, its server is chosen by. Later turns of a chat begin alike."""
LOAD_SLACK = 1.2
"""A prompt leaves its own server once that has this many times the requests of the least busy one, and one more."""


@dataclass(eq=False)
class Backend:
    """One server, with its health and its requests in flight."""

    url: str
    info: ServerInfo | None = None
    """None unless it is healthy."""
    trouble: str = "it has not answered yet"
    answered: int = 0
    """Requests for tokens."""
    requests: set[asyncio.Task[Reply]] = field(default_factory=set)


def choose(backends: list[Backend], prefix: bytes) -> Backend:
    """The server that this prefix hashes to, whose cache may hold it; or the least busy, if that one is far busier.

    Each server is hashed with the prefix, so a server that comes or goes moves only its own prompts.
    """
    own = max(backends, key=lambda backend: hashlib.sha256(backend.url.encode() + prefix).digest())
    idlest = min(backends, key=lambda backend: len(backend.requests))
    return own if len(own.requests) <= LOAD_SLACK * len(idlest.requests) + 1 else idlest


class Backends:
    """The servers behind a router, and which of them may answer."""

    def __init__(self, session: aiohttp.ClientSession, urls: list[str], timeout_seconds: float) -> None:
        self._session = session
        self._timeout_seconds = timeout_seconds
        self._trained = False
        self.all = [Backend(url) for url in urls]

    async def generate(self, path: str, body: bytes, prefix: bytes) -> Reply:
        """Send a request for tokens to one server. If that fails or is too slow, each other server gets a try."""
        untried = self.require_fit()
        while True:
            untried.remove(backend := choose(untried, prefix))
            untried = [each for each in untried if each in self.fit()]
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    status, reply = await self.send(backend, "POST", path, body)
            except (Refused, TimeoutError):
                if not untried:
                    raise Refused(
                        503, "No server answered in time", "send the request again", code="no_server"
                    ) from None
            else:
                backend.answered += status < 500
                if status < 500 or not untried:
                    return status, reply

    def fit(self) -> list[Backend]:
        """The servers that may answer. One that the trainer has dropped, or has yet to find, holds old weights."""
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


def main(config: RouterConfig) -> None:
    async def serve(listener: socket.socket) -> None:
        async with _routing(config.server_urls, config.request_timeout, listener, config.demanded_token):
            log.info(
                "listening on http://%s:%d, before %d server(s)", config.host, config.port, len(config.server_urls)
            )
            await until_signalled()

    with first_error():
        asyncio.run(serve(listen(config.host, config.port)))


@asynccontextmanager
async def one_url(urls: list[str], timeout_seconds: float) -> AsyncIterator[str]:
    """The lone server's, or that of a router in this process."""
    if len(urls) == 1:
        yield urls[0]
        return
    async with _routing(urls, timeout_seconds, listener := listen(LOOPBACK, 0), None):
        yield f"http://{LOOPBACK}:{listener.getsockname()[1]}"


def routes(backends: Backends) -> list[Route]:
    async def health() -> Json:
        if not backends.fit():  # It needs no token, so it names no server.
            raise Refused(503, "No server can answer.", code="no_server")
        return {"serving": len(backends.fit()), "answered": [each.answered for each in backends.all]}

    async def servers() -> list[str]:
        return [each.url for each in backends.all]

    async def ask_any(method: str, path: str, request: Json | None = None) -> Any:
        backend = min(backends.require_fit(), key=lambda each: len(each.requests))
        body = None if request is None else msgspec.json.encode(request)
        return _passed_on(path, await backends.send(backend, method, path, body))

    async def generate(path: str, request: Json) -> Any:
        if request.get("stream"):
            raise Refused(400, "The router does not stream", "leave out 'stream'", code="option_unsupported")
        return _passed_on(path, await backends.generate(path, msgspec.json.encode(request), _prefix_of(request)))

    return [
        Route("GET", "/health", health),
        Route("GET", "/servers", servers),
        *(
            Route("GET", path, partial(ask_any, "GET", path), cancellable=True)
            for path in ("/v1/models", WEIGHTS_PATH, VOCABULARY_PATH)
        ),
        *(
            Route("POST", path, partial(ask_any, "POST", path), Json, cancellable=True)
            for path in ("/tokenize", PROMPT_PATH, TEMPLATE_PATH, CHECK_PATH, REPLY_PATH)
        ),
        *(
            Route("POST", path, partial(generate, path), Json, cancellable=True)
            for path in ("/generate", "/v1/completions", "/v1/chat/completions")
        ),
    ]


@asynccontextmanager
async def _routing(
    urls: list[str], timeout_seconds: float, listener: socket.socket, token: str | None
) -> AsyncIterator[None]:
    async with open_session() as session:
        backends = Backends(session, urls, timeout_seconds)
        async with asyncio.TaskGroup() as tasks:
            watching = [tasks.create_task(backends.watch(backend)) for backend in backends.all]
            async with listening(build_app(routes(backends), token), listener):
                yield
            for task in watching:
                task.cancel()
        log.info("answered: %s", ", ".join(f"{each.answered} by {each.url}" for each in backends.all))


def _prefix_of(request: Json) -> bytes:
    prompt = request.get("prompt") or request.get("messages")
    ids = prompt.get("prompt_token_ids") if isinstance(prompt, dict) else request.get("prompt")
    return msgspec.json.encode(ids[:PREFIX_LENGTH] if isinstance(ids, list) else str(prompt)[:PREFIX_LENGTH])


def _passed_on(path: str, reply: Reply) -> msgspec.Raw:
    return read_reply("a server", path, *reply, msgspec.Raw)
