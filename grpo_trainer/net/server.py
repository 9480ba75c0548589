"""Serves a table of routes with aiohttp."""

import gzip
import io
import socket
import zlib
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from grpo_trainer.base.signals import until_signalled
from grpo_trainer.errors import Refused
from grpo_trainer.net.guard import check_caller
from grpo_trainer.net.routes import JSON, Route, error_body, too_large
from grpo_trainer.wire.limits import BODY_BYTES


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
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5, auto_decompress=False)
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
    async def handle(request: web.Request) -> web.Response:
        try:
            body = await _read_body(request)
        except Refused as error:
            return json_response(error.status, error_body(error))
        status, reply = await route.answer(body, request.query)
        return web.Response(status=status, body=reply, content_type=route.content_type if status == 200 else JSON)

    return handle


async def _read_body(request: web.Request) -> bytes:
    """Inflated here, because aiohttp passes gzip that was cut short as if it were whole."""
    if (request.content_length or 0) > BODY_BYTES:
        raise too_large()
    try:
        body = await request.read()
        if request.headers.get("Content-Encoding", "").lower() == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(BODY_BYTES + 1)
    except web.HTTPRequestEntityTooLarge:
        raise too_large() from None
    except (OSError, EOFError, zlib.error) as error:
        raise Refused(400, f"Invalid gzip payload: {error}", code="request_invalid") from None
    if len(body) > BODY_BYTES:
        raise too_large()
    return body
