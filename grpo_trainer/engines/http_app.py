"""Our own HTTP server, for an engine that runs without one."""

import logging
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from grpo_trainer.base.signals import until_signalled
from grpo_trainer.bridge.server.updates import Torn, WeightUpdates
from grpo_trainer.config.roles import ServeConfig
from grpo_trainer.engines.generate import generate_route, score_probe
from grpo_trainer.engines.openai import OpenAiRoutes, TokenizingEngine
from grpo_trainer.net.ports import listen
from grpo_trainer.net.routes import Route, error_body
from grpo_trainer.net.server import build_app, json_response, listening

log = logging.getLogger(__name__)


def routes(engine: TokenizingEngine, updates: WeightUpdates, served_name: str) -> list[Route]:
    return [*OpenAiRoutes(engine, served_name).routes(), generate_route(engine), *updates.routes()]


async def serve_engine(engine: TokenizingEngine, config: ServeConfig) -> None:
    """Serve an engine that has no HTTP app of its own, until a signal ends it."""
    updates = WeightUpdates(engine, partial(score_probe, engine))

    @web.middleware
    async def refuse_when_torn(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await updates.unless_torn(request.path, lambda: handler(request))
        except Torn as error:
            return json_response(error.status, error_body(error))

    app = build_app(
        routes(engine, updates, config.serving.served_model_name or config.model_name), config.demanded_token
    )
    app.middlewares.append(refuse_when_torn)
    await updates.start(config.awaits_trainer)
    async with listening(app, listen(config.host, config.port)):
        log.info("ready: listening on http://%s:%d", config.host, config.port)
        await until_signalled()
