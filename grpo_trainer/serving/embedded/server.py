"""Loads the model and serves it."""

import asyncio
import logging

import torch
from aiohttp import web
from aiohttp.typedefs import Handler
from transformers import AutoTokenizer

from grpo_trainer.architectures import keeps_plain_cache
from grpo_trainer.bridge.memory import default_device, dtype_name
from grpo_trainer.config.roles import ServeConfig
from grpo_trainer.errors import UserError
from grpo_trainer.model_files import canonical_name, trusts_remote_code
from grpo_trainer.models import load_model
from grpo_trainer.net.ports import listen
from grpo_trainer.net.routes import error_body
from grpo_trainer.net.server import build_app, json_response, serve_until_signalled
from grpo_trainer.serving.embedded.engine import EmbeddedEngine
from grpo_trainer.serving.embedded.openai import OpenAiRoutes
from grpo_trainer.serving.generate import generate_route
from grpo_trainer.serving.updates import TORN, Torn, WeightUpdates
from grpo_trainer.wire.weights import ModelInfo

log = logging.getLogger(__name__)

FALLBACK_MODEL_LEN = 2048


def serve(config: ServeConfig) -> None:
    engine = load_engine(config)
    updates = WeightUpdates(engine)

    @web.middleware
    async def refuse_when_torn(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await updates.unless_torn(request.path, lambda: handler(request))
        except Torn:
            return json_response(503, error_body(TORN))

    openai = OpenAiRoutes(engine, config.served_model_name or config.model_name)
    app = build_app([*openai.routes(), generate_route(engine), *updates.routes()])
    app.middlewares.append(refuse_when_torn)
    listener = listen(config.host, config.port)
    log.info("listening on http://%s:%d", config.host, config.port)
    asyncio.run(serve_until_signalled(app, listener))


def load_engine(config: ServeConfig) -> EmbeddedEngine:
    device = default_device()
    model = load_model(config.model_name, getattr(torch, config.dtype_on(device.type)), device)
    try:
        tokenizer = AutoTokenizer.from_pretrained(config.model_name, trust_remote_code=trusts_remote_code())
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"Cannot load the tokenizer of '{config.model_name}' ({cause}); give a whole model.") from error
    if not keeps_plain_cache(model):
        raise UserError(
            f"The transformers engine serves attention-only models, unlike '{config.model_name}'; use vLLM."
        )

    text_config = model.config.get_text_config()
    own_length = getattr(text_config, "max_position_embeddings", None)
    if own_length and (config.max_model_len or 0) > own_length:
        raise UserError(f"--max-model-len {config.max_model_len} is over the model's own {own_length}; lower it.")
    length = config.max_model_len or own_length or FALLBACK_MODEL_LEN
    name = canonical_name(config.model_name)
    info = ModelInfo("transformers", name, dtype_name(model.dtype), text_config.vocab_size, length)
    return EmbeddedEngine(model.requires_grad_(False), tokenizer, info)
