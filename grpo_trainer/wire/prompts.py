"""Requests for a prompt's ids, which a server builds so that an environment needs no tokenizer."""

from typing import Any, Literal

from msgspec import Struct

from grpo_trainer.wire.problems import Messages

PROMPT_PATH = "/v1/prompt"
TEMPLATE_PATH = "/v1/prompt/template"

PromptFormat = Literal["chat", "raw", "continue"]


class Prompting(Struct, omit_defaults=True):
    """The flags that shape a prompt, with the template as its text. A checkpoint keeps those that its run was given."""

    prompt_format: PromptFormat | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    stop: tuple[str, ...] = ()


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


class Prompt(Struct):
    """A prompt, ready to sample from."""

    tokens: list[int]
    text: str
    """Decoded from the ids."""
    max_model_len: int
    warnings: list[str] = []
