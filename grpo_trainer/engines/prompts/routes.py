"""The routes by which an environment has its prompts built, and its completions read."""

import asyncio
import json
import logging
from functools import lru_cache, partial
from typing import Any

import msgspec

from grpo_trainer.base.model_files import GENERATION_FILE, end_tokens, find_file
from grpo_trainer.engines.engine import Engine
from grpo_trainer.engines.generate import fitting
from grpo_trainer.engines.prompts.observations import ids_after
from grpo_trainer.engines.prompts.probe import ProbedTemplate
from grpo_trainer.engines.prompts.template import ChatTemplate, Encoded
from grpo_trainer.errors import Refused
from grpo_trainer.net.routes import Route
from grpo_trainer.runs.prompting import read_prompting
from grpo_trainer.wire import prompts as wire
from grpo_trainer.wire.images import IMAGES_A_SAMPLE, images_in, with_image_parts
from grpo_trainer.wire.problems import Messages
from grpo_trainer.wire.prompts import Prompt, Prompting, PromptRequest, TemplateInfo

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
        self._template = lru_cache(8)(
            partial(ChatTemplate, self._engine.tokenizer, stop_ids=stop_ids, processor=self._engine.processor)
        )
        self._probed = lru_cache(32)(lambda source, text: ProbedTemplate(self._template(source), json.loads(text)))

    def routes(self) -> list[Route]:
        return [
            Route("POST", wire.PROMPT_PATH, self.prompt, PromptRequest),
            Route("POST", wire.TEMPLATE_PATH, self.about, Prompting),
            Route("POST", wire.CHECK_PATH, self.check, Prompting),
            Route("POST", wire.REPLY_PATH, self.reply, wire.ReplyRequest),
            Route("GET", wire.VOCABULARY_PATH, self.vocabulary),
        ]

    async def vocabulary(self) -> dict[str, int]:
        """Each token's id, by which a student tells whether this model can be its teacher."""
        return self._engine.tokenizer.get_vocab()

    async def about(self, given: Prompting) -> TemplateInfo:
        """Complete an environment's settings with the server's, and describe the template."""
        given.chat_template = given.chat_template or self._source
        given.chat_template_kwargs = self._variables | given.chat_template_kwargs
        template = self._template(given.chat_template)
        given.chat_template = given.chat_template and template.source  # A checkpoint needs the text of ADD_TOOLS.
        return TemplateInfo(given, bool(template.source), template.openings)

    async def check(self, given: Prompting) -> wire.TemplateCheck:
        """Say how the template treats tools and history."""
        return self._probe(given.chat_template, given.chat_template_kwargs).check

    async def reply(self, request: wire.ReplyRequest) -> wire.Reply:
        """Read a completion as an assistant's message."""
        probed = self._probe(request.chat_template, request.chat_template_kwargs)
        tools = _tools_in(self._variables | request.chat_template_kwargs)
        if tools and probed.check.refusal:
            raise Refused(400, probed.check.refusal, code="tools_unsupported")
        return probed.parse(request.prompt_ending, request.completion, tools)

    async def prompt(self, request: PromptRequest) -> Prompt:
        """Encode a chat or a text."""
        source, warnings = request.chat_template, list[str]()
        if processor := self._engine.processor:  # Off the loop. The template then finds them ready.
            for image in images_in(request.messages or [])[:IMAGES_A_SAMPLE]:
                await asyncio.to_thread(processor.expansion, image)
        if request.messages is not None and request.after_token is not None:
            variables = self._checked(request.messages, request.chat_template_kwargs)
            ids = ids_after(self._template(source or self._source), request.after_token, request.messages, variables)
        elif request.messages is not None:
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
        return self._template(source or self._source).encode(messages, self._checked(messages, variables), **how)

    def _checked(self, messages: Messages, variables: dict[str, Any]) -> dict[str, Any]:
        """Refuse a chat of the wrong shape or size. Returns its variables, on top of the server's."""
        msgspec.convert(messages, list[_Message])
        _tools_in(variables)
        if not messages:
            raise Refused(400, "The chat has no message.", code="chat_refused")
        fitting(self._engine, str([with_image_parts(messages, lambda _: {}), variables]))
        return self._variables | variables

    def _probe(self, source: str | None, variables: dict[str, Any]) -> ProbedTemplate:
        others = {name: value for name, value in (self._variables | variables).items() if name != "tools"}
        return self._probed(source or self._source, fitting(self._engine, json.dumps(others, sort_keys=True)))


def _tools_in(variables: dict[str, Any]) -> list[dict[str, Any]] | None:
    return msgspec.convert(variables.get("tools"), list[dict[str, Any]] | None)
