"""Finds the tokens with which a chat template opens and closes turns, by rendering a few chats."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from grpo_trainer.wire.problems import Messages

# These stand within a turn, and users write them in instructions and prefills, where they must stay tokens.
_REASONING_TAG = re.compile("think|thought|reason|channel", re.IGNORECASE)
_BODY, _CALL_ID = "31415926", "call00001"
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


@dataclass(frozen=True)
class TurnTokens:
    """The tokens that a message's content must not give rise to, as texts."""

    of_any_turn: frozenset[str]
    of_results: frozenset[str]
    """Those and the tags around a tool's result. Other messages may name such a tag, to explain the format."""
    openers: frozenset[str]
    begins_with_bos: bool

    def including(self, tokens: frozenset[str]) -> "TurnTokens":
        return replace(self, of_any_turn=self.of_any_turn | tokens, of_results=self.of_results | tokens)


def find_turn_tokens(
    tokenizer: PreTrainedTokenizerBase, render: Callable[[Messages, bool], str], stop_ids: Collection[int]
) -> TurnTokens:
    """`render` takes a chat and whether to add the generation prompt, and returns "" where the template refuses."""
    added = tokenizer.added_tokens_decoder
    # Some tokenizers also add runs of white space, or whole words.
    special = {each.content: each.special for each in added.values() if re.match(r"[^\w\s].*\w", each.content)}
    pattern = any_of(special)

    def tokens_in(text: str) -> list[str]:
        return [token for token in pattern.findall(text) if not _REASONING_TAG.search(token)]

    system, user, assistant = ({"role": role, "content": _BODY} for role in ("system", "user", "assistant"))
    chats = [render(chat, True) for chat in ([user, assistant, user], [system, user])]
    bos, ends = str(tokenizer.bos_token or ""), [added[each].content for each in stop_ids if each in added]
    of_any_turn = {*tokens_in("".join(chats)), *ends, bos, str(tokenizer.eos_token)} & set(special)

    openers = set()
    for text in chats:
        for start in (text, text.removeprefix(bos)):  # SmolLM2's BOS is its opener.
            if first := pattern.match(start.lstrip()):
                opener = first[0]
                openers |= {opener} if opener != bos or not pattern.match(text, len(bos)) else set()
    if len(frames := chats[0].split(_BODY)) == 4:
        to_user = tokens_in(frames[2])
        openers |= set(to_user[1:] or to_user)  # The first of several closes the assistant's turn.

    calling: Messages = [user, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
    called = tokens_in(render(calling, False))
    answered = render([*calling, {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": _BODY}], True)
    around_result = {token for token in tokens_in(answered) if token not in called}
    of_any_turn |= {token for token in (*around_result, *called[-1:]) if special[token]}
    return TurnTokens(
        frozenset(of_any_turn),
        frozenset(of_any_turn | around_result),
        frozenset(openers - {*ends, str(tokenizer.eos_token)}),
        bool(bos) and chats[0].startswith(bos),
    )


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """A pattern for any of the texts. As in a tokenizer, the longest wins."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
