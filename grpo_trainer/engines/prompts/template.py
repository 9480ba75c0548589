"""A chat template that loses nothing in silence, and under which users' text stays text."""

import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from grpo_trainer.engines.prompts.forms import IMAGE_MARK, forms_of
from grpo_trainer.engines.prompts.guard import MARK, Guard
from grpo_trainer.engines.prompts.traces import losses
from grpo_trainer.engines.prompts.turns import find_turn_tokens
from grpo_trainer.errors import Refused
from grpo_trainer.wire.images import IMAGES_A_SAMPLE, image_parts, images_in, with_image_parts
from grpo_trainer.wire.problems import Messages
from grpo_trainer.wire.prompts import ADD_TOOLS

if TYPE_CHECKING:
    from grpo_trainer.model.processor import ImageProcessor

_NO_VARIABLES = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"tools", "documents"}
_SYSTEM_ROLES = ("system", "developer")
_SPELT_TOKEN = (
    "a message spells a token that opens or closes a turn, or marks an image, and the model gets it as ordinary text; "
    "for prompts that are already templated, pass --prompt-format raw"
)


class Encoded(NamedTuple):
    """A prompt's ids, and what its author should know of them."""

    ids: list[int]
    warnings: list[str]


class ChatTemplate:
    """One template, on one tokenizer. Where `apply_chat_template` keeps a chat whole, the ids are the same."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        source: str | None = None,
        stop_ids: Collection[int] = (),
        processor: "ImageProcessor | None" = None,
    ) -> None:
        """`source` is in place of the tokenizer's own template. ADD_TOOLS stands for that one, with tools added."""
        if source == ADD_TOOLS:
            source = _with_tools(tokenizer)
        self.tokenizer, self._given = tokenizer, source
        self.source = source or str(getattr(tokenizer, "chat_template", None) or "")
        self.turns = find_turn_tokens(tokenizer, self._probe, stop_ids)
        self.stop_ids = frozenset({*stop_ids, tokenizer.eos_token_id})
        self.turn_ids = self.stop_ids | set(tokenizer.convert_tokens_to_ids(list(self.turns.of_any_turn)))
        self._processor = processor
        self._guard = Guard(tokenizer, self.turns.including(processor.tokens) if processor else self.turns, self.source)
        self._bos = str(tokenizer.bos_token or "")
        self.openings = sorted({bos + opener for opener in self.turns.openers for bos in ("", self._bos)})

    def encode(
        self, messages: Messages, variables: dict[str, Any], generation_prompt: bool = True, continued: bool = False
    ) -> Encoded:
        """Encode a chat. If `continued`, the ids end within its last message."""
        rendered, warnings = self.marked_text(messages, variables, generation_prompt, continued)
        ids, spelt = self._guard.encode(rendered)
        return Encoded(ids, [*warnings, *self._doubts_about(variables), *[_SPELT_TOKEN] * spelt])

    def ids_behind(
        self, label: str, messages: Messages, variables: dict[str, Any], generation_prompt: bool = True
    ) -> list[int]:
        """Encode only what follows a label that stands in the chat."""
        _, found, rest = self.marked_text(messages, variables, generation_prompt, False)[0].partition(label)
        if not found:
            raise Refused(400, "The chat template leaves a part of the assistant's turn out", code="chat_refused")
        return self._guard.encode(rest)[0]

    def decode(self, ids: list[int]) -> str:
        """The text of ids, with their special tokens."""
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def marked_text(
        self, messages: Messages, variables: dict[str, Any], generation_prompt: bool, continued: bool
    ) -> tuple[str, list[str]]:
        """The rendered chat with the guard's marks, and any warnings."""
        if reserved := _NO_VARIABLES & set(variables):
            cause = f"chat_template_kwargs has '{min(reserved)}', which is no variable of a template"
            raise Refused(400, cause, "remove it", code="chat_refused")
        generation_prompt &= not continued
        expansions = self._expansions(messages)
        messages = with_image_parts(messages, lambda _: {"type": "image"})
        form, warnings = self._fitting_form(messages, variables, generation_prompt)
        try:
            pieces = self._around_images(form, variables, generation_prompt, continued)
            return "".join(chain.from_iterable(zip(pieces, [*expansions, ""], strict=True))), warnings
        except Exception as error:  # A template can raise anything.
            raise _failed(str(error).replace(MARK, "")) from None

    def encode_raw(self, text: str) -> list[int]:
        """Encode a text as it is, with one BOS if the model takes that."""
        bos, is_templated = self._bos, text.lstrip().startswith(tuple(self.openings))
        wants_bos = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        if bos and (wants_bos or (is_templated and self.turns.begins_with_bos) or text.startswith(bos)):
            while text.startswith(bos * 2):
                text = text.removeprefix(bos)
            if not text.startswith(bos):  # Apart, so that the text's first word is cut as the tokenizer would cut it.
                return [self.tokenizer.bos_token_id, *self.tokenizer.encode(text, add_special_tokens=False)]
        return self.tokenizer.encode(text, add_special_tokens=False)

    def encode_text(self, text: str) -> list[int]:
        """Encode a text that must open or close no turn."""
        return self._guard.encode(self._guard.marked(text, is_result=True))[0]

    def marked(self, text: str) -> str:
        """A message's text with the guard's marks."""
        return self._guard.marked(text)

    def ids_following(self, before: str, text: str) -> list[int]:
        """Encode a marked text that follows another, whose ids are fixed already."""
        # A token may span the seam. The text is then encoded apart, but not as a beginning, which may gain a space.
        for anchor in (before, "\n"):
            head, whole = (self._guard.encode(each)[0] for each in (anchor, anchor + text))
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self._guard.encode(text)[0]

    def _expansions(self, messages: Messages) -> list[str]:
        """The text that stands for each of the chat's images."""
        if not (count := len(list(image_parts(messages)))):
            return []
        if self._processor is None:
            remedy = "for a vision model, pass --images to grpo-run or grpo-serve"
            raise Refused(400, "The chat has an image, and the model is shown none", remedy, code="chat_refused")
        if count > IMAGES_A_SAMPLE:
            raise Refused(400, f"The chat has over {IMAGES_A_SAMPLE} images.", code="over_limit")
        return [self._processor.expansion(image).text for image in images_in(messages)]

    def _around_images(
        self, form: Messages, variables: dict[str, Any], generation_prompt: bool, continued: bool = False
    ) -> list[str]:
        """The marked text, cut at each token that the template has written for an image."""
        marked = [self._guard.marked(message, is_result=message["role"] == "tool") for message in form]
        text = self._render(marked, self._guard.marked(variables), generation_prompt, continued)
        if self._processor is None:
            return [text]
        if IMAGE_MARK in text:  # The template takes only a text there, as for a tool's result.
            around = {"type": "text", "text": IMAGE_MARK}
            example = self._render([{"role": "user", "content": [around, {"type": "image"}, around]}], {}, False)
            text = text.replace(IMAGE_MARK, example.split(IMAGE_MARK)[1])
        return text.split(self._processor.placeholder)

    def _doubts_about(self, variables: dict[str, Any]) -> Iterator[str]:
        for name, value in variables.items():
            if name != "tools" and not re.search(rf"(?<![\w.]){re.escape(name)}\b", self.source):
                yield f"the chat template has no variable '{name}', so it changes nothing"
            elif str(value).lower() == "false" and isinstance(value, str):
                yield f"the template's variable '{name}' is a text, which counts as true; write false without quotes"

    def _fitting_form(
        self, messages: Messages, variables: dict[str, Any], generation_prompt: bool
    ) -> tuple[Messages, list[str]]:
        """The first form of the chat that the template keeps whole, with any warnings. If none, it is refused."""

        def render(chat: Messages, tools: list[Any] | None) -> str:
            return self._render(chat, variables | ({"tools": tools} if tools else {}), generation_prompt)

        causes, images = [], len(list(image_parts(messages)))
        for form in forms_of(messages, self.source):
            try:
                lost = losses(form, variables.get("tools"), render)
                if images and len(self._around_images(form, variables, generation_prompt)) != images + 1:
                    lost.refused.append("an image")
            except Refused:
                raise
            except Exception as error:
                causes.append(_failed(str(error)))
                continue
            if not lost.refused:
                return form, lost.warnings
            causes.append(Refused(400, f"The chat template leaves {lost.refused[0]} out", code="chat_refused"))
        raise Refused(400, causes[0].cause, self._remedy(messages), code=causes[0].code)

    def _remedy(self, messages: Messages) -> str:
        roles, user = {message["role"] for message in messages}, {"role": "user", "content": "?"}
        if not self._probe([user], True):
            return "give --chat-template one that works, or for a base model pass --prompt-format raw"
        if roles & set(_SYSTEM_ROLES) and not self._probe([user | {"role": "system"}, user], True):
            return "this template has no system role, so put that text into the first user message"
        if "tool" in roles or any(message.get("tool_calls") for message in messages):
            return f"pass --chat-template {ADD_TOOLS}, which writes calls and results into other messages"
        return "write the chat as this template expects it, or give another as --chat-template"

    def _probe(self, messages: Messages, generation_prompt: bool) -> str:
        """The rendered text of a chat, or "" if the template does not keep it whole."""
        for form in forms_of(messages, self.source):
            with suppress(Exception):
                if not losses(form, None, lambda chat, _: self._render(chat, {}, generation_prompt)).refused:
                    return self._render(form, {}, generation_prompt)
        return ""

    def _render(
        self, messages: Messages, variables: dict[str, Any], generation_prompt: bool, continued: bool = False
    ) -> str:
        text = self.tokenizer.apply_chat_template(
            messages,
            chat_template=self._given,
            add_generation_prompt=generation_prompt,
            continue_final_message=continued,
            tokenize=False,
            **variables,
        )
        return str(text)


def _with_tools(tokenizer: PreTrainedTokenizerBase) -> str:
    """The tokenizer's template, behind a preamble. The result is plain Jinja, which a checkpoint can keep."""
    preamble = Path(__file__).with_name("add_tools.jinja").read_text("utf-8")
    if not getattr(tokenizer, "chat_template", None):
        cause = "The model has no chat template to add tools to"
        raise Refused(400, cause, "give --chat-template a Jinja file", code="chat_template_missing")
    return preamble + tokenizer.get_chat_template().removeprefix(preamble)


def _failed(cause: str) -> Refused:
    first_line = cause.partition("\n")[0]
    return Refused(400, f"The chat template failed ({first_line:.200})", code="chat_template_failed")
