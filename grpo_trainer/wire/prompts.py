"""Requests for a prompt's ids and for a completion's message, so that an environment needs no tokenizer."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from grpo_trainer.wire.limits import TOKENS_A_SEQUENCE
from grpo_trainer.wire.problems import Messages

PROMPT_PATH = "/v1/prompt"
TEMPLATE_PATH = "/v1/prompt/template"
CHECK_PATH = "/v1/prompt/check"
REPLY_PATH = "/v1/prompt/reply"
VOCABULARY_PATH = "/v1/prompt/vocabulary"

ADD_TOOLS = "add-tools"
"""In place of a template's text: the model's own template, with tools added."""
PROMPT_ENDING = 32
"""How many of a prompt's last ids are needed to read the completion, since the prompt may have opened the reasoning."""

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
PromptFormat = Literal["chat", "raw", "continue"]


class Prompting(Struct, omit_defaults=True):
    """The flags that shape a prompt, with the template as its text. A checkpoint keeps those that its run was given."""

    prompt_format: PromptFormat | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    stop: tuple[str, ...] = ()
    images: bool = False
    image_size: int | None = None


class TemplateInfo(Struct):
    """What a server makes of an environment's `Prompting`."""

    prompting: Prompting
    """With the server's own template and variables, where the environment gave none."""
    has_template: bool
    openings: list[str]
    """How a text that is already templated can begin: with a token that opens a turn, after any BOS."""


class PromptRequest(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A chat, or else a text."""

    messages: Messages | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    """They go on top of the server's. `tools` is one of them."""
    continue_final_message: bool = False
    text: str = ""
    """Raw: it is encoded as it is, after one BOS if the model takes that."""
    follows: bool = False
    """True for a text that an environment adds to a raw prompt. It gets no BOS, and opens no turn."""
    after_token: TokenId | None = None
    """The last id of a completion that the messages answer. Only the ids that must follow it are then returned."""


class Prompt(Struct):
    """A prompt, ready to sample from."""

    tokens: list[int]
    text: str
    """Decoded from the ids."""
    max_model_len: int
    warnings: list[str] = []


class TemplateCheck(Struct):
    """What a probe has shown of a chat template."""

    refusal: str | None = None
    """Why the template cannot be used with tools, if so."""
    call_format: str | None = None
    parallel_calls: bool = False
    missing_stop: str | None = None
    """The token that ends a call, if sampling would not stop at it."""
    rewrites_after_result: bool = False
    rewrites_after_user: bool = False
    """Whether a tool's result, or a user's message, changes how the turn before it is written."""


class ReplyRequest(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A completion, with the template and the variables of its prompt. Calls are read only if those have `tools`."""

    prompt_ending: Annotated[list[TokenId], Meta(max_length=PROMPT_ENDING)]
    completion: Annotated[list[TokenId], Meta(max_length=TOKENS_A_SEQUENCE)]
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class Reply(Struct):
    """What the model has written."""

    message: dict[str, Any]
    """`role` and `content`, a text; and where there are any, `reasoning_content` and `tool_calls`. A call is as
    OpenAI has it, but its `arguments` are an object."""
    malformed: str | None = None
    """Why a call could not be read. The message then has no calls, and its content has their text."""
