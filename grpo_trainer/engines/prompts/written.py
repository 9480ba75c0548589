"""The ids that a model would have to sample, to write a given turn. SFT trains on these.

A turn's prompt is built as it is for sampling. The turn is what the template adds to that prompt, up to and including
the token at which sampling stops.
"""

import re
import secrets
from typing import Any, NamedTuple

from grpo_trainer.engines.prompts.call_formats import REASONING_TAGS
from grpo_trainer.engines.prompts.forms import Message, text_of
from grpo_trainer.engines.prompts.guard import MARK
from grpo_trainer.engines.prompts.observations import as_sampled
from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.engines.prompts.traces import REASONING_FIELDS
from grpo_trainer.engines.prompts.turns import any_of
from grpo_trainer.errors import Refused
from grpo_trainer.wire.images import Image, images_in
from grpo_trainer.wire.problems import Messages

_QUESTION = {"role": "user", "content": "?"}
_LABEL = f"1{secrets.randbelow(10**20):020}"
_REASONING_TAG = any_of([tag for pair in REASONING_TAGS for tag in pair])


class Written(NamedTuple):
    """One turn of a demonstration."""

    prompt: list[int]
    ids: list[int]
    warnings: list[str]
    images: tuple[Image, ...] = ()
    """Those of its prompt."""


def written_turn(
    template: ChatTemplate, history: Messages, message: Message, variables: dict[str, Any], continued: bool = False
) -> Written:
    """An assistant's message after a chat. If `continued`, it goes on with the chat's last message."""
    prompt, warnings = template.encode(history, variables, continued=continued)
    before = template.marked_text(history, variables, True, continued)[0]
    if continued:
        joined = message | {"content": text_of(history[-1].get("content")) + text_of(message.get("content"))}
        whole = template.marked_text([*history[:-1], joined], variables, False, False)[0]
        if not whole.startswith(before):
            raise _refusal("The chat template rewrites the message that is continued", "leave out --prompt-format")
        text = whole.removeprefix(before)
    else:
        text = _with_reasoning(template, before, _turn_text(template, history, before, message, variables), message)
    ids = as_sampled(template, template.ids_following(before, text))
    if not template.stop_ids.intersection(ids[-1:]):
        ids = _ended(template, ids, message, variables, warnings)
    return Written(prompt, ids, [*warnings, *_lost_pieces(template, text, message)], images_in(history))


def written_text(template: ChatTemplate, prompt: str, completion: str) -> Written:
    """A completion of a raw prompt. It ends with the tokenizer's EOS, unless it spells an end of its own."""
    ends = {template.decode([each]): each for each in template.stop_ids if each is not None}
    end = next((text for text in ends if text and completion.rstrip().endswith(text)), None)
    if end is None and template.tokenizer.eos_token_id is None:
        raise _refusal("The tokenizer has no EOS to end a completion with", "give the model one")
    text = completion.rstrip().removesuffix(end) if end else completion
    ids = template.ids_following(template.marked(prompt), template.marked(text))
    return Written(template.encode_raw(prompt), [*ids, ends[end] if end else template.tokenizer.eos_token_id], [])


def _turn_text(
    template: ChatTemplate, history: Messages, prompt: str, message: Message, variables: dict[str, Any]
) -> str:
    """What the template writes for the message, after the generation prompt. It has the guard's marks."""

    def rendered(*chat: Message, generation_prompt: bool = False) -> str:
        return template.marked_text(list(chat), variables, generation_prompt, False)[0]

    if (whole := rendered(*history, message)).startswith(prompt):
        return whole.removeprefix(prompt)
    # The message has changed how the history is written, so it is rendered after a chat that has none.
    whole, prompt = rendered(_QUESTION, message), rendered(_QUESTION, generation_prompt=True)
    if whole.startswith(prompt):
        return whole.removeprefix(prompt)
    # The generation prompt ends otherwise than a finished turn begins, such as with an empty thought.
    header, found, _ = rendered(_QUESTION, {"role": "assistant", "content": _LABEL}).partition(_LABEL)
    if found and whole.startswith(header):
        return whole.removeprefix(header)
    raise _refusal(
        "The chat template begins an assistant's message otherwise than its prompt does, so no model could sample it",
        "if it has reasoning, turn thinking on in --chat-template-kwargs; or give another --chat-template",
    )


def _with_reasoning(template: ChatTemplate, prompt: str, text: str, message: Message) -> str:
    """Some templates cut the reasoning out of a message's text, though the model is to write it."""
    for opening, closing in REASONING_TAGS:
        thought, closed, _ = text_of(message.get("content")).rpartition(closing)
        is_open = prompt.rstrip().endswith(opening)
        if closed and closing not in text.replace(MARK, ""):
            text = template.marked(thought + closed) + text
        if is_open and text.replace(MARK, "").lstrip().startswith(opening):
            text = template.marked(opening).join(text.split(template.marked(opening))[1:]).removeprefix("\n")
        if closed and text.replace(MARK, "").count(closing) > text_of(message["content"]).count(closing):
            raise _refusal(
                "The chat template writes a thought of its own before the one in the assistant's text",
                "move that reasoning to the message's reasoning_content",
            )
        if is_open and closing not in text.replace(MARK, ""):
            raise _refusal(
                f"The prompt ends with {opening}, which the assistant's message does not close",
                f"write its reasoning and {closing} into its text, or turn thinking off in --chat-template-kwargs",
            )
    return text


def _ended(
    template: ChatTemplate, ids: list[int], message: Message, variables: dict[str, Any], warnings: list[str]
) -> list[int]:
    """End a turn in which the template has written no token that stops the sampling."""
    if ids and ids[-1] in template.turn_ids:
        end = template.decode(ids[-1:])
        warnings.append(f"a turn ends with {end}, at which sampling does not stop; give later runs --stop '{end}'")
        return ids
    # Under GLM's template, the model ends its turn by opening the next.
    calls = message.get("tool_calls")
    following = {"role": "tool", "content": "?"} if calls else _QUESTION
    chat: Messages = [_QUESTION, {"role": "assistant", "content": _LABEL}, following]
    try:
        after = as_sampled(template, template.ids_behind(_LABEL, chat, variables))
    except Refused:
        after = []
    if after and after[-1] in template.stop_ids and not template.decode(after[:-1]).strip():
        return [*ids, *after]
    if template.tokenizer.eos_token_id is None:
        raise _refusal("Neither the chat template nor the tokenizer has a token that ends a turn", "give the model one")
    return [*ids, template.tokenizer.eos_token_id]


def _lost_pieces(template: ChatTemplate, text: str, message: Message) -> list[str]:
    """A warning for each piece of the message that its turn lacks."""
    stops = any_of([template.decode([each]) for each in template.stop_ids if each is not None])
    sampled = "".join(stops.split(text)[0].replace(MARK, "").split())
    pieces = {
        "text": _REASONING_TAG.split(text_of(message.get("content"))),
        "reasoning": [text_of(message.get(name)) for name in REASONING_FIELDS],
        "tool call": [str((call.get("function") or call).get("name", "")) for call in message.get("tool_calls") or ()],
    }
    return [
        f"the chat template leaves an assistant's {kind} out of its turn, so that is not trained on"
        for kind, parts in pieces.items()
        if any(re.sub(r"\s", "", part) not in sampled for part in parts)
    ]


def _refusal(cause: str, remedy: str) -> Refused:
    return Refused(400, cause, remedy, code="chat_refused")
