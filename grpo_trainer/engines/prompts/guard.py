"""Keeps users' text from opening or closing a turn.

Before a chat is rendered, a mark goes behind every character of its text that could begin a turn token. So whatever
the template then joins or cuts, a turn token without a mark is the template's own, and only those become such ids.
"""

import json
import re
import secrets
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from grpo_trainer.engines.prompts.turns import TurnTokens, any_of
from grpo_trainer.errors import Refused

MARK, _ALIAS = (f"{secrets.randbelow(10**24):024}" for _ in range(2))
"""Digits, which pass unchanged through every filter of a template's."""
_TAG = re.compile(r".[^<>\[\]]{0,60}[>\]]")


class Guard:
    """Marks the text of messages, and encodes what a template has made of them."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, turns: TurnTokens, template: str) -> None:
        self._tokenizer, self._turns, self._template = tokenizer, turns, template
        self._tokens = any_of(turns.of_results)
        self._first_characters = any_of({token[0] for token in turns.of_results})
        self._ids = {tokenizer.convert_tokens_to_ids(token) for token in turns.of_results}

    def marked(self, value: Any, is_result: bool = False) -> Any:
        """A copy of a JSON value, with every text in it marked."""
        if isinstance(value, dict):
            return {self.marked(key, is_result): self.marked(each, is_result) for key, each in value.items()}
        if isinstance(value, list):
            return [self.marked(each, is_result) for each in value]
        if not isinstance(value, str):
            return value
        kept_text = tuple(self._turns.of_results if is_result else self._turns.of_any_turn)

        def mark(found: re.Match[str]) -> str:
            tag = _TAG.match(value, found.start())
            # A template must still find the tags that it looks for, such as </think>.
            is_sought = tag and tag[0] in self._template and not any(t in tag[0] or tag[0] in t for t in kept_text)
            return found[0] if is_sought else found[0] + MARK

        return self._first_characters.sub(mark, value)

    def encode(self, rendered: str) -> tuple[list[int], bool]:
        """The ids of a rendered chat, and whether its users' text has spelt a turn token."""
        own = len(self._tokens.findall(rendered))
        ids: list[int] = self._tokenizer.encode(rendered.replace(MARK, ""), add_special_tokens=False)
        if sum(each in self._ids for each in ids) <= own:
            return ids, False
        if hasattr(self._tokenizer, "backend_tokenizer"):
            renamed, real_ids = self._renamed
            text = self._tokens.sub(lambda found: _alias(found[0]), rendered).replace(MARK, "")
            ids = [real_ids.get(each, each) for each in renamed.encode(text, add_special_tokens=False).ids]
        if sum(each in self._ids for each in ids) > own:
            raise Refused(
                400,
                "A message spells a token that opens or closes a turn, which this tokenizer cannot encode as text",
                "take it out of the message",
                code="chat_refused",
            )
        return ids, True

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[Any, int]]:
        """A copy of the tokenizer that knows turn tokens only by their aliases, and its added tokens' real ids."""
        layout = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in layout["added_tokens"]:
            if token["content"] in self._turns.of_results:
                token["content"] = _alias(token["content"])
        copy = Tokenizer.from_str(json.dumps(layout))
        return copy, {copy.token_to_id(token["content"]): token["id"] for token in layout["added_tokens"]}


def _alias(token: str) -> str:
    return f"{token[0]}{_ALIAS}{token[1:]}"
