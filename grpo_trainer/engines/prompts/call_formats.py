"""The common ways to write a tool call and reasoning, as fields of transformers' response templates.

No model is named for one: `replies.py` takes the first format under which a probe call survives the chat template.
"""

from typing import Any

Fields = dict[str, dict[str, Any]]

_CONTENT = {"content_args": {"strip": False}, "repeats": True, "join": ""}
_DSML = "\uff5cDSML\uff5c ?"
_RECIPIENT = r" ?to=functions\.(?P<name>[^\s<]+)"
_CHANNEL = r"<\|channel\|>\w+"


def _calls(function: Any, **field: Any) -> dict[str, Any]:
    return {"repeats": True, "content": "json", "transform": {"function": function}} | field


def _named_calls(**field: Any) -> dict[str, Any]:
    """Calls whose opening holds the name, and whose body is the arguments."""
    return _calls({"name": "{name}", "arguments": "{content}"}, **field)


def _tagged_calls(argument: str, **field: Any) -> dict[str, Any]:
    """Calls with a tag for each argument. The values are text, and get their types from the tool's schema."""
    return _named_calls(content="xml-inline", content_args={"tag_pattern": argument}, **field)


def _within_text(calls: dict[str, Any]) -> Fields:
    """Whatever is no call is the reply's text."""
    return {"content": _CONTENT, "tool_calls": calls}


def _in_channels(calls: dict[str, Any], reasoning: str, content: str, end: str) -> Fields:
    """The reply is a row of parts, each with a header."""
    return {
        "reasoning_content": _CONTENT | {"open_pattern": reasoning, "close_pattern": end},
        "content": _CONTENT | {"open_pattern": content, "close_pattern": end},
        "tool_calls": calls,
    }


PLAIN: Fields = {"content": _CONTENT}

CALL_FORMATS: dict[str, Fields] = {
    "JSON in <tool_call>": _within_text(_calls("{content}", open="<tool_call>", close="</tool_call>")),
    "<function=NAME> in <tool_call>": _within_text(
        _tagged_calls(
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
            open_pattern=r"<tool_call>\s*(?:<function=(?P<name>[^>\n]+)>)?",
            close="</tool_call>",
        )
    ),
    "<arg_key> in <tool_call>": _within_text(
        _tagged_calls(
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
            open_pattern=r"<tool_call>\s*(?P<name>[^\s<]*)",
            close="</tool_call>",
        )
    ),
    "bare JSON": _within_text(
        _calls(
            {"name": "{content.name}", "arguments": "{content.parameters}"},
            # An answer may be JSON too, so only this beginning makes a call of it.
            open_pattern=r'\A\s*(?:<\|python_tag\|>|(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters"))',
        )
    ),
    "call:NAME{...}": _within_text(
        _named_calls(
            open_pattern=r"<\|tool_call>(?:call:(?P<name>[^\s{]+))?",
            close="<tool_call|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        )
    ),
    "Harmony": _in_channels(
        _named_calls(
            # The template puts the recipient before the channel, and the model mostly puts it after.
            open_pattern=rf"(?:{_RECIPIENT}{_CHANNEL}|{_CHANNEL}{_RECIPIENT})[^<]*(?:<\|constrain\|>\w*)?<\|message\|>",
            close=["<|call|>", "<|end|>"],
        ),
        reasoning=r"<\|channel\|>analysis<\|message\|>",
        content=r"<\|channel\|>(?:final|commentary)[^<=]*(?:<\|constrain\|>\w*)?<\|message\|>",
        end=r"<\|end\|>",
    ),
    "[TOOL_CALLS]NAME[ARGS]": _within_text(
        _named_calls(open_pattern=r"\[TOOL_CALLS\](?:(?P<name>[^\[]+)\[ARGS\])?", close_pattern=r"(?=\[TOOL_CALLS\])")
    ),
    "a JSON list after [TOOL_CALLS]": _within_text(
        _calls({"name": "{name}", "arguments": "{arguments}"}, open="[TOOL_CALLS]", repeats=False, transform_each=True)
    ),
    "DSML": _within_text(
        _tagged_calls(
            rf'<{_DSML}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_DSML}parameter>',
            open_pattern=rf'(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke name="(?P<name>[^"]+)">',
            close_pattern=rf"</{_DSML}invoke>(?:\s*</{_DSML}\w*calls>)?",
        )
    ),
    "<atem:invoke>": _in_channels(
        _tagged_calls(
            r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
            open_pattern=r'<atem:invoke name="(?P<name>[^"]+)">',
            close="</atem:invoke>",
        ),
        reasoning=r"to=self<\|message\|>",
        content=r"to=(?:user|commentary)<\|message\|>",
        end=r"<\|eom\|>",
    ),
    "JSON after <|content_invoke_tool_json|>": _in_channels(
        _calls(
            {"name": "{content.name}", "arguments": "{content.args}"},
            open="<|content_invoke_tool_json|>",
            close="<|end_message|>",
        ),
        reasoning=r"<\|content_thinking\|>",
        content=r"<\|content_text\|>",
        end=r"<\|end_message\|>",
    ),
    # A response template cannot read Python, so these calls come out of it as text.
    "Python in <|tool_call_start|>": _within_text(
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "repeats": True}
    ),
    "Python in <function_calls>": _within_text(
        {"open": "<function_calls>", "close": "</function_calls>", "repeats": True}
    ),
}

REASONING_TAGS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"))
