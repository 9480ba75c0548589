"""Serves a table of routes with aiohttp."""

import asyncio
import gzip
import io
import socket
import zlib
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from grpo_trainer.base.signals import until_signalled
from grpo_trainer.errors import Refused
from grpo_trainer.net.guard import check_caller
from grpo_trainer.net.routes import JSON, Route, error_body, too_large
from grpo_trainer.wire.limits import BODY_BYTES

IDLE_SECONDS = 75.0
"""A connection without a request is closed after this long."""
STALL_SECONDS = 30.0
"""A request whose body makes no progress for this long is refused."""
UNREAD_BYTES = 2**16
"""About how much of a body is buffered before its handler reads it."""


def build_app(routes: Iterable[Route], token: str | None = None) -> web.Application:
    """An app that answers the routes. With `token`, callers must send it."""
    app = web.Application(client_max_size=BODY_BYTES, middlewares=[web.middleware(partial(_guard, token))])
    for route in routes:
        app.router.add_route(route.method, route.path, _handler(route))
    return app


def json_response(status: int, body: bytes) -> web.Response:
    return web.Response(status=status, body=body, content_type=JSON)


async def serve_until_signalled(app: web.Application, listener: socket.socket) -> None:
    async with listening(app, listener):
        await until_signalled()


@asynccontextmanager
async def listening(app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.5,
        auto_decompress=False,
        keepalive_timeout=IDLE_SECONDS,
        read_bufsize=UNREAD_BYTES,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=2048).start()
        yield
    finally:
        await runner.cleanup()


async def _guard(token: str | None, request: web.Request, handler: Handler) -> web.StreamResponse:
    own_address, *_ = request.get_extra_info("sockname") or ["127.0.0.1"]
    try:
        check_caller(request.path, request.headers, own_address, token)
    except Refused as error:
        return json_response(error.status, error_body(error))
    return await handler(request)


def _handler(route: Route) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            body = await _read_body(request)
        except Refused as error:
            return json_response(error.status, error_body(error))
        if route.streams:
            return await _streamed(route, request, body)
        return _response(route, *await route.answer(body, request.query))

    return handle


def _response(route: Route, status: int, body: bytes) -> web.Response:
    return web.Response(status=status, body=body, content_type=route.content_type if status == 200 else JSON)


async def _streamed(route: Route, request: web.Request, body: bytes) -> web.StreamResponse:
    stream = web.StreamResponse(headers={"Content-Type": route.content_type})

    async def write(part: bytes) -> None:
        await stream.prepare(request)
        await stream.write(part)
        await asyncio.sleep(0)  # A quick reader never makes us wait, and other requests need their turn.

    with suppress(ConnectionError):  # The caller has hung up.
        status, end = await route.answer(body, request.query, write)
        if not stream.prepared:
            return _response(route, status, end)
        if status == 200:
            await stream.write_eof(end)
        elif request.transport:  # It is too late for a status, and the reply must not pass for a whole one.
            request.transport.abort()
    return stream


async def _read_body(request: web.Request) -> bytes:
    """Inflated here, because aiohttp passes gzip that was cut short as if it were whole."""
    if (request.content_length or 0) > BODY_BYTES:
        raise too_large()
    received = io.BytesIO()
    try:
        while received.tell() <= BODY_BYTES and not request.content.at_eof():
            async with asyncio.timeout(STALL_SECONDS):
                received.write(await request.content.readany())
    except TimeoutError:
        raise Refused(503, f"The body stalled for {STALL_SECONDS:g} s", "send it again", code="body_stalled") from None
    body = received.getvalue()
    if len(body) <= BODY_BYTES and request.headers.get("Content-Encoding", "").lower() == "gzip":
        try:
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(BODY_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise Refused(400, f"Invalid gzip payload: {error}", code="request_invalid") from None
    if len(body) > BODY_BYTES:
        raise too_large()
    return body
