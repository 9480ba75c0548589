"""The endpoint plugin: adds /generate and the weight routes to vLLM's app."""

import asyncio
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import State
from starlette.types import ASGIApp, Receive, Scope, Send

from grpo_trainer.net.routes import Route, error_body
from grpo_trainer.serving.generate import generate_route
from grpo_trainer.serving.updates import TORN, WeightUpdates
from vllm_patching.engine import VllmEngine
from vllm_patching.launch import PLUGIN_NAME


class EndpointPlugin:
    name = PLUGIN_NAME
    required_tasks = ("generate",)

    def __init__(self) -> None:
        self._engine = VllmEngine()
        self._updates = WeightUpdates(self._engine)

    def attach_router(self, app: FastAPI) -> None:
        for route in (generate_route(self._engine), *self._updates.routes()):
            app.add_api_route(route.path, _endpoint(route), methods=[route.method])
        app.add_middleware(_RefuseWhenTorn, updates=self._updates)

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        self._engine.connect(engine_client, args.model)


class _RefuseWhenTorn:
    def __init__(self, app: ASGIApp, updates: WeightUpdates) -> None:
        self._app = app
        self._updates = updates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = scope["type"] == "http" and self._updates.refuses(scope["path"])
        await (_json_response(503, error_body(TORN)) if refused else self._app)(scope, receive, send)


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
