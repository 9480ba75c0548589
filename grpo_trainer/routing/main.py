"""grpo-router: the routes that read a server, and none that change one."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgspec

from grpo_trainer.config.roles import RouterConfig
from grpo_trainer.errors import Refused, first_error
from grpo_trainer.net.async_client import open_session
from grpo_trainer.net.ports import LOOPBACK, listen
from grpo_trainer.net.replies import read_reply
from grpo_trainer.net.routes import Route
from grpo_trainer.net.server import build_app, listening, until_signalled
from grpo_trainer.routing.backends import Backends, Reply
from grpo_trainer.routing.balancer import Balancer
from grpo_trainer.wire.weights import WEIGHTS_PATH

log = logging.getLogger(__name__)

Json = dict[str, Any]

PREFIX_LENGTH = 2**14
"""How much of a prompt its server is chosen by."""


def main(config: RouterConfig) -> None:
    async def serve(listener: socket.socket) -> None:
        async with _routing(config.server_urls, config.request_timeout, listener):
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
    async with _routing(urls, timeout_seconds, listener := listen(LOOPBACK, 0)):
        yield f"http://{LOOPBACK}:{listener.getsockname()[1]}"


def routes(backends: Backends, balancer: Balancer) -> list[Route]:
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
        return _passed_on(path, await balancer.send(path, msgspec.json.encode(request), _prompt_of(request)))

    return [
        Route("GET", "/health", health),
        Route("GET", "/servers", servers),
        *(Route("GET", path, partial(ask_any, "GET", path), cancellable=True) for path in ("/v1/models", WEIGHTS_PATH)),
        Route("POST", "/tokenize", partial(ask_any, "POST", "/tokenize"), Json, cancellable=True),
        *(
            Route("POST", path, partial(generate, path), Json, cancellable=True)
            for path in ("/generate", "/v1/completions", "/v1/chat/completions")
        ),
    ]


@asynccontextmanager
async def _routing(urls: list[str], timeout_seconds: float, listener: socket.socket) -> AsyncIterator[None]:
    async with open_session() as session:
        balancer = Balancer(session, backends := Backends(session, urls))
        async with balancer.running(timeout_seconds) as until_it_ends, asyncio.TaskGroup() as tasks:
            watching = [tasks.create_task(each) for each in (until_it_ends(), *map(backends.watch, backends.all))]
            async with listening(build_app(routes(backends, balancer)), listener):
                yield
            for task in watching:
                task.cancel()
        log.info("answered: %s", ", ".join(f"{each.answered} by {each.url}" for each in backends.all))


def _prompt_of(request: Json) -> list[int]:
    """vllm-router follows prefixes only in ids, so a text goes as its characters' numbers."""
    prompt = request.get("prompt") or request.get("messages")
    ids = prompt.get("prompt_token_ids") if isinstance(prompt, dict) else prompt
    if isinstance(ids, list) and all(type(each) is int and 0 <= each < 2**31 for each in ids[:PREFIX_LENGTH]):
        return ids[:PREFIX_LENGTH] or [0]
    return list(map(ord, str(prompt)[:PREFIX_LENGTH])) or [0]


def _passed_on(path: str, reply: Reply) -> msgspec.Raw:
    return read_reply("a server", path, *reply, msgspec.Raw)
