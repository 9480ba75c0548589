"""An environment's prompts. The server builds them, so that the environment needs no tokenizer that could differ."""

import hashlib
import logging
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from grpo_trainer.base.logs import NEWS
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.engines.prompts.forms import text_of
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.wire.problems import Messages, Problem
from grpo_trainer.wire.prompts import (
    ADD_TOOLS,
    CHECK_PATH,
    PROMPT_ENDING,
    PROMPT_PATH,
    REPLY_PATH,
    TEMPLATE_PATH,
    Prompt,
    Prompting,
    PromptRequest,
    Reply,
    ReplyRequest,
    TemplateCheck,
    TemplateInfo,
)

log = logging.getLogger(__name__)

PROBLEMS_CHECKED = 5000
"""How many are looked at before the first is posed. A later chat that the template refuses fails its episodes."""
MOST_SHAPES = 100
Call = Callable[[str, Any, Any], Awaitable[Any]]
"""Posts a body to one of the server's routes, and reads the reply as a type."""


class PromptTooLong(Exception):
    """The prompt leaves no room for a completion."""


class Opening(NamedTuple):
    """How an episode begins."""

    messages: Messages
    """For display and for the record."""
    request: PromptRequest


class Prompts:
    """Makes prompts of a task's problems. `settle` comes before all else."""

    def __init__(self, call: Call, options: TaskOptions) -> None:
        self._call, self._options = call, options
        template = options.template
        self.prompting = Prompting(
            options.prompts.prompt_format, template.template_text(), template.template_variables(), options.prompts.stop
        )
        """With the server's own template and variables, once it is settled."""
        self._own_template = self.prompting.chat_template
        self._all_raw = False
        self._openings: dict[bool, tuple[str, ...]] = {False: (), True: ()}
        """How the templated prompts begin, in the training problems (False) and in the held-out ones (True)."""
        self._warned: set[str] = set()
        self._check: TemplateCheck | None = None
        self._tools: dict[str, Any] = {}

    async def settle(self, train: Iterable[Problem], held_out: Iterable[Problem]) -> None:
        """Ask the server for its template, and choose the format where the flags leave it open."""
        info: TemplateInfo = await self._post(TEMPLATE_PATH, self.prompting, TemplateInfo)
        self.prompting, given = info.prompting, self.prompting.prompt_format
        if not info.has_template and given in ("chat", "continue"):
            raise UserError(
                f"The model has no chat template, which --prompt-format {given} needs",
                "give one as --chat-template, or pass --prompt-format raw",
                code="chat_template_missing",
            )
        if given or not info.has_template:
            self._all_raw = given in ("raw", None)
            if not given:
                log.info("the model has no chat template, so the prompts are raw text", extra=NEWS)
            return
        if self._options.dataset.eval_data:
            self._openings = {False: _openings_of(train, info), True: _openings_of(held_out, info)}
        else:
            self._openings = dict.fromkeys(self._openings, _openings_of(chain(train, held_out), info))
        if any(found := self._openings.values()):
            which = "the" if all(found) else "the held-out" if self._openings[True] else "the training"
            log.info("%s prompts are already templated, so they are taken as raw text", which, extra=NEWS)

    async def check(self, problems: list[Problem], is_held_out: bool, place: Callable[[int, bool], str]) -> None:
        """Build one prompt of each shape, so that a chat that the template loses is refused before any training."""
        shapes: set[tuple[Any, ...]] = set()
        for index, problem in enumerate(problems):
            fields = [(each["role"], type(each.get("content")), *each) for each in problem.messages[-20:]]
            if (shape := (*fields, *problem.chat_template_kwargs)) in shapes or len(shapes) == MOST_SHAPES:
                continue
            shapes.add(shape)
            try:
                await self.build(self.opening(problem, problem.messages, is_held_out))
            except PromptTooLong:
                continue
            except UserError as error:
                raise UserError(f"{place(index, is_held_out)}: {error.cause}", error.remedy, code=error.code) from None

    def opening(self, problem: Problem, messages: Messages, is_held_out: bool) -> Opening:
        """What to ask the server for, to begin an episode of this problem with these messages."""
        is_templated = isinstance(problem.prompt, str) and problem.prompt.lstrip().startswith(
            self._openings[is_held_out]
        )
        if is_templated and self._options.environment == "gsm8k":
            raise UserError(
                "The prompts are already templated, so gsm8k's instruction would stand in the assistant's turn",
                "give --env dataset --reward gsm8k, which leaves them as they are",
                code="flags_conflict",
            )
        if (system := self._options.system_prompt) is not None:
            if is_templated:
                raise UserError(
                    "The prompts are already templated, so --system-prompt has no place in them",
                    "leave it out, or write it into the prompts",
                    code="flags_conflict",
                )
            others = [message for message in messages if message["role"] not in ("system", "developer")]
            messages = [{"role": "system", "content": system}, *others]
        if self._all_raw or is_templated:
            return Opening(messages, PromptRequest(None, self._own_template, text=self._raw_text(problem, messages)))
        return self.of_call(problem, messages, {})

    def of_call(self, problem: Problem, messages: Messages, variables: dict[str, Any]) -> Opening:
        """What to ask the server for, to answer an agent. Its messages stand as they are."""
        variables = self.prompting.chat_template_kwargs | self._tools | problem.chat_template_kwargs | variables
        continued = self.prompting.prompt_format == "continue" and messages[-1]["role"] == "assistant"
        return Opening(messages, PromptRequest(messages, self._own_template, variables, continued))

    def require_chats(self) -> None:
        """Refuse raw prompts, for an agent."""
        if self._all_raw:
            raise UserError(
                "An agent sends chats, and the prompts are raw text",
                "give a --chat-template, and leave out --prompt-format raw",
                code="chat_template_missing",
            )

    async def build(self, opening: Opening) -> Prompt:
        """The ids that an episode begins with."""
        prompt = await self._ask(opening.request)
        for warning in set(prompt.warnings) - self._warned:
            self._warned.add(warning)
            log.warning("%s", warning)
        return prompt

    async def between_turns(self, opening: PromptRequest, observation: Messages, last_id: int) -> list[int]:
        """The ids that follow a completion which ended with `last_id`: the observation, and the next turn's opening."""
        if opening.messages is None:
            text = "\n".join(_text_of(message) for message in observation)
            return (await self._ask(PromptRequest(None, self._own_template, text=text, follows=True))).tokens
        request = PromptRequest(observation, opening.chat_template, opening.chat_template_kwargs, after_token=last_id)
        return (await self._ask(request)).tokens

    async def parse(self, request: PromptRequest, prompt: list[int], completion: list[int]) -> Reply:
        """Read a completion as an assistant's message, with its reasoning and its calls of the request's tools.

        `prompt` is the ids that it was sampled after. A call's id comes of the ids, so that a seeded run repeats.
        """
        variables = request.chat_template_kwargs
        if variables.get("tools"):
            await self.require_tools()
        body = ReplyRequest(prompt[-PROMPT_ENDING:], completion, request.chat_template, variables)
        reply: Reply = await self._post(REPLY_PATH, body, Reply)
        for at, call in enumerate(reply.message.get("tool_calls", ())):
            # Mistral's templates take only nine letters or digits.
            call["id"] = hashlib.sha256(msgspec.json.encode([at, prompt, completion])).hexdigest()[:9]
        return reply

    async def check_template(self) -> TemplateCheck:
        """What a probe shows of the template: how it writes tool calls, and whether it rewrites history."""
        if self._check is None:
            self._check = await self._post(CHECK_PATH, self.prompting, TemplateCheck)
        return self._check

    async def offer_tools(self, schemas: list[dict[str, Any]]) -> None:
        """Put these tools into each prompt whose row has none of its own."""
        await self.require_tools()
        self._tools = {"tools": schemas}

    @property
    def has_raw_text(self) -> bool:
        """True if some prompts go through no template."""
        return self._all_raw or any(self._openings.values())

    async def require_tools(self) -> None:
        """Refuse a template under which a call, or its result, would be lost."""
        if self.has_raw_text:
            raise UserError(
                "Tools need a chat template, and the prompts are raw text",
                "give prompts that are not yet templated, leave out --prompt-format raw, and for a base model pass "
                "--chat-template a Jinja file",
                code="tools_unsupported",
            )
        if refusal := (await self.check_template()).refusal:
            remedy = f"pass --chat-template {ADD_TOOLS}, which adds tools to the model's own template"
            if self._own_template == ADD_TOOLS:
                remedy = "give --chat-template a Jinja file that has tools"
            raise UserError(refusal, remedy, code="tools_unsupported")

    def _raw_text(self, problem: Problem, messages: Messages) -> str:
        """The user's text as the file has it, after any system text."""
        *system, last = messages
        if last["role"] != "user" or any(message["role"] not in ("system", "developer") for message in system):
            raise UserError(
                "A chat of several turns cannot be raw text",
                "give a --chat-template, and leave out --prompt-format raw",
                code="chat_refused",
            )
        text, as_given = _text_of(last), problem.as_given.get("prompt", "")
        if (problem.chat_template_kwargs or self.prompting.chat_template_kwargs) and "raw" not in self._warned:
            self._warned.add("raw")
            log.warning("a raw prompt has no template, so tools and chat_template_kwargs change nothing")
        return "\n\n".join([*map(_text_of, system), as_given if as_given.strip() == text else text])

    async def _ask(self, request: PromptRequest) -> Prompt:
        return await self._post(PROMPT_PATH, request, Prompt)

    async def _post(self, path: str, body: Any, reply_type: Any) -> Any:
        try:
            return await self._call(path, body, reply_type)
        except Refused as error:
            if error.code == "text_too_long" or error.status == 413:
                raise PromptTooLong("too many characters to tokenise") from None
            if error.status in (400, 422):
                raise UserError(error.cause, error.remedy, code=error.code) from None
            raise


def _openings_of(problems: Iterable[Problem], info: TemplateInfo) -> tuple[str, ...]:
    """The template's openings, if there are plain-text prompts and each begins with one. Else none."""
    texts = (problem.prompt for problem in problems if isinstance(problem.prompt, str))
    begins = (text.lstrip().startswith(tuple(info.openings)) for text in texts)
    return tuple(info.openings) if next(begins, False) and all(begins) else ()


def _text_of(message: dict[str, Any]) -> str:
    try:
        return text_of(message.get("content"))
    except Refused as error:
        raise UserError(error.cause, error.remedy, code=error.code) from None
