"""The routes by which an environment has its prompts built."""

import json
import logging
from functools import lru_cache, partial
from typing import Any

import msgspec

from grpo_trainer.base.model_files import GENERATION_FILE, end_tokens, find_file
from grpo_trainer.engines.engine import Engine
from grpo_trainer.engines.generate import fitting
from grpo_trainer.engines.prompts.template import ChatTemplate, Encoded
from grpo_trainer.errors import Refused
from grpo_trainer.net.routes import Route
from grpo_trainer.runs.prompting import read_prompting
from grpo_trainer.wire.problems import Messages
from grpo_trainer.wire.prompts import PROMPT_PATH, TEMPLATE_PATH, Prompt, Prompting, PromptRequest, TemplateInfo

log = logging.getLogger(__name__)


class _Message(msgspec.Struct):
    """What every message must be like. It may have other fields."""

    role: str
    tool_calls: list[dict[str, Any]] | None = None


class PromptRoutes:
    """Builds prompts with an engine's tokenizer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def start(self, model: str, template: str | None, variables: dict[str, Any]) -> None:
        """Take the server's flags, once the engine has its tokenizer. A checkpoint brings its run's variables."""
        if saved := read_prompting(model).chat_template_kwargs:
            log.info("the model was trained with --chat-template-kwargs %s, which stand by default", json.dumps(saved))
        self._source, self._variables = template, saved | variables
        stop_ids = end_tokens(find_file(model, GENERATION_FILE))
        self._template = lru_cache(8)(partial(ChatTemplate, self._engine.tokenizer, stop_ids=stop_ids))

    def routes(self) -> list[Route]:
        return [
            Route("POST", PROMPT_PATH, self.prompt, PromptRequest),
            Route("POST", TEMPLATE_PATH, self.about, Prompting),
        ]

    async def about(self, given: Prompting) -> TemplateInfo:
        """Complete an environment's settings with the server's, and describe the template."""
        given.chat_template = given.chat_template or self._source
        given.chat_template_kwargs = self._variables | given.chat_template_kwargs
        template = self._template(given.chat_template)
        return TemplateInfo(given, bool(template.source), template.openings)

    async def prompt(self, request: PromptRequest) -> Prompt:
        """Encode a chat or a text."""
        source, warnings = request.chat_template, list[str]()
        if request.messages is not None:
            continued = request.continue_final_message
            ids, warnings = self.encode(request.messages, request.chat_template_kwargs, source, continued=continued)
        else:
            template = self._template(source or self._source)
            ids = (template.encode_text if request.follows else template.encode_raw)(
                fitting(self._engine, request.text)
            )
        return Prompt(ids, self._engine.decode(ids), self._engine.info.max_model_len, warnings)

    def encode(self, messages: Messages, variables: dict[str, Any], source: str | None, **how: bool) -> Encoded:
        """Encode a chat, under the server's template unless `source` is another."""
        msgspec.convert(messages, list[_Message])
        msgspec.convert(variables.get("tools"), list[dict[str, Any]] | None)
        if not messages:
            raise Refused(400, "The chat has no message.", code="chat_refused")
        fitting(self._engine, str([messages, variables]))
        return self._template(source or self._source).encode(messages, self._variables | variables, **how)
