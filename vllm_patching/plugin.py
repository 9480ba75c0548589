"""The endpoint plugin: adds /generate and the weight routes to vLLM's app."""

import asyncio
import logging
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers, State
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from grpo_trainer.errors import Refused
from grpo_trainer.net.guard import check_caller
from grpo_trainer.net.routes import Route, error_body, too_large
from grpo_trainer.net.waiting import RETRY_SECONDS
from grpo_trainer.serving.generate import generate_route
from grpo_trainer.serving.updates import WeightUpdates
from grpo_trainer.wire.limits import BODY_BYTES
from vllm_patching.engine import VllmEngine
from vllm_patching.launch import PLUGIN_NAME

log = logging.getLogger(__name__)


class EndpointPlugin:
    name = PLUGIN_NAME
    required_tasks = ("generate",)

    def __init__(self) -> None:
        self._engine = VllmEngine()
        self._updates = WeightUpdates(self._engine)

    def attach_router(self, app: FastAPI) -> None:
        for route in (generate_route(self._engine), *self._updates.routes()):
            app.add_api_route(route.path, _endpoint(route), methods=[route.method])
        app.add_middleware(_Gate, updates=self._updates)

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        self._engine.connect(engine_client, args.model)
        log.info("the patches to vLLM are in place")
        await self._updates.start()
        self._announcing = asyncio.create_task(_announce(args.host, args.port))


async def _announce(host: str, port: int) -> None:
    """Log a ready line once the port takes connections. Uvicorn logs none for a socket that is handed to it."""
    while True:
        with suppress(OSError):
            _, connection = await asyncio.open_connection(host, port)
            connection.close()
            return log.info("ready: Uvicorn running on http://%s:%d", host, port)
        await asyncio.sleep(RETRY_SECONDS)


class _Gate:
    def __init__(self, app: ASGIApp, updates: WeightUpdates) -> None:
        self._app = app
        self._updates = updates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Before every route, vLLM's own too."""
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, begun = Headers(scope=scope), False

        async def watched_send(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            check_caller(scope["path"], headers, (scope.get("server") or ["127.0.0.1"])[0])
            if "transfer-encoding" in headers:
                raise Refused(
                    411, "Send a Content-Length, by which the body's size is checked.", code="request_invalid"
                )
            if int(headers.get("content-length", 0)) > BODY_BYTES:
                raise too_large()
            await self._updates.unless_torn(scope["path"], lambda: self._app(scope, receive, watched_send))
        except Refused as error:
            if not begun:
                await _json_response(error.status, error_body(error))(scope, receive, send)


def _endpoint(route: Route) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        answer = asyncio.ensure_future(route.answer(await request.body(), request.query_params))
        hang_up = asyncio.ensure_future(request.receive())  # After the body, the only message left is a disconnect.
        try:
            await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
            return _json_response(*answer.result()) if answer.done() else Response(status_code=499)
        finally:
            answer.cancel()
            hang_up.cancel()

    return endpoint


def _json_response(status: int, body: bytes) -> Response:
    return Response(body, status, media_type="application/json")
