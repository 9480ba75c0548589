"""Our own HTTP server, for an engine that runs without one."""

import logging
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from grpo_trainer.base.signals import until_signalled
from grpo_trainer.bridge.server.protocol import Torn
from grpo_trainer.bridge.server.start import load_start
from grpo_trainer.bridge.server.updates import WeightUpdates
from grpo_trainer.config.roles import ServeConfig
from grpo_trainer.engines.engine import Engine
from grpo_trainer.engines.generate import generate_route, score_probe
from grpo_trainer.engines.openai import OpenAiRoutes
from grpo_trainer.engines.prompts.routes import PromptRoutes
from grpo_trainer.net.ports import listen
from grpo_trainer.net.routes import Route, error_body
from grpo_trainer.net.server import build_app, json_response, listening

log = logging.getLogger(__name__)


def generation_routes(engine: Engine, config: ServeConfig) -> list[Route]:
    """Every route but those of the weights."""
    prompts, served_name = PromptRoutes(engine), config.serving.served_model_name or config.model_name
    prompts.start(config.model_name, config.template.template_text(), config.template.template_variables())
    return [*OpenAiRoutes(engine, prompts, served_name).routes(), *prompts.routes(), generate_route(engine)]


async def serve_engine(engine: Engine, config: ServeConfig) -> None:
    """Serve an engine that has no HTTP app of its own, until a signal ends it."""
    updates = WeightUpdates(engine, partial(score_probe, engine))

    @web.middleware
    async def refuse_when_torn(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await updates.unless_torn(request.path, lambda: handler(request))
        except Torn as error:
            return json_response(error.status, error_body(error))

    app = build_app([*generation_routes(engine, config), *updates.routes()], config.demanded_token)
    app.middlewares.append(refuse_when_torn)
    await load_start(engine, config.model_name, config.trust_remote_code)
    await updates.start(config.awaits_trainer)
    async with listening(app, listen(config.host, config.port)):
        log.info("ready: listening on http://%s:%d", config.host, config.port)
        await until_signalled()
