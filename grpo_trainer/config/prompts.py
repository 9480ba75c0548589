"""The flags that say how a problem becomes a prompt."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_trainer.config.checks import json_object, require
from grpo_trainer.config.options import Options
from grpo_trainer.errors import UserError
from grpo_trainer.wire.prompts import ADD_TOOLS, PromptFormat


@dataclass(frozen=True, kw_only=True)
class TemplateOptions(Options):
    """The chat template."""

    chat_template: str | None = None
    """A Jinja file to use in place of the model's own template; or add-tools, which adds tools to that one."""
    chat_template_kwargs: str | None = None
    """Variables for the template, as a JSON object, such as {"enable_thinking": false}."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.template_variables()

    def template_variables(self) -> dict[str, Any]:
        """What --chat-template-kwargs holds."""
        return json_object("chat_template_kwargs", self.chat_template_kwargs, '{"enable_thinking": false}')

    def template_text(self) -> str | None:
        """The template that --chat-template names. As in vLLM, the flag may also hold the template itself."""
        if self.chat_template is None or self.chat_template == ADD_TOOLS or "{{" in self.chat_template:
            return self.chat_template
        try:
            return Path(self.chat_template).read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"Cannot read {self.chat_template} ({error})",
                "give --chat-template a Jinja file, in UTF-8",
                code="file_unreadable",
            ) from None


@dataclass(frozen=True, kw_only=True)
class PromptOptions(Options):
    """The prompt."""

    prompt_format: PromptFormat | None = None
    """chat goes through the template; raw is the text as it is; continue goes on from a closing assistant message.
    By default chat, but raw for a model without a template, and for a file whose prompts are already templated."""
    stop: tuple[str, ...] = ()
    """Texts that end a completion, such as </answer>. The completion keeps the text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(all(self.stop), "--stop has an empty text", "remove it", code="flag_invalid")
