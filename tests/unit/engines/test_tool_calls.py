"""Reading tool calls and showing their results, against `apply_chat_template` under every template that TRL ships."""

import functools
import json

import pytest

from grpo_trainer.engines.prompts.observations import ids_after
from grpo_trainer.engines.prompts.probe import ProbedTemplate
from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.wire.prompts import ADD_TOOLS, PROMPT_ENDING
from tests.support.templates import NAMES, source_of, tokenizer_for

NEVER_REFUSED = ("qwen2_5", "qwen3", "qwen3_5", "llama3_1", "gemma4", "gptoss")
USUAL = ("qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma4", "gptoss", "glm5", "lfm2_2_5", "gemma3", "lfm2")
TEMPLATES = [pytest.param(name, marks=() if name in USUAL else pytest.mark.slow) for name in NAMES]

TYPES = {"code": "string", "count": "integer", "exact": "boolean", "note": "string", "rows": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": each, "description": "."} for key, each in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Finds.", "parameters": SCHEMA}}]
ARGUMENTS = {"code": "007", "count": 3, "exact": True, "note": "Zoë: 1 < 2, {a} [b]", "rows": [1, 2]}
CALL = {"type": "function", "function": {"name": "look_up", "arguments": ARGUMENTS}}
QUESTION = {"role": "user", "content": "QUESTION?"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL | {"id": "abcdefghi"}]}
RESULT = {"role": "tool", "name": "look_up", "tool_call_id": "abcdefghi", "content": "RESULT42"}


@functools.cache
def probed(name, source=None, stops=(), **variables):
    tokenizer = tokenizer_for(name)
    tokenizer.add_special_tokens({"extra_special_tokens": list(stops)})
    template = ChatTemplate(tokenizer, source, tokenizer.convert_tokens_to_ids(list(stops)))
    return template, ProbedTemplate(template, variables)


def rendered(template, chat, generation_prompt):
    """By transformers alone. A few templates want a call's arguments as JSON text, or content as a list of parts."""
    calling = json.loads(json.dumps(CALLING))
    calling["tool_calls"][0]["function"]["arguments"] = json.dumps(ARGUMENTS, ensure_ascii=False)
    how = {"chat_template": template.source, "add_generation_prompt": generation_prompt, "tokenize": False}
    try:
        return template.tokenizer.apply_chat_template(chat, TOOLS, **how)
    except Exception:
        return template.tokenizer.apply_chat_template(
            [calling if each is CALLING else each for each in chat], TOOLS, **how
        )


def assert_round_trip(template, probe):
    encode = functools.partial(template.tokenizer.encode, add_special_tokens=False)
    prompt, called = (
        encode(rendered(template, [QUESTION], True)),
        encode(rendered(template, [QUESTION, CALLING], False).rstrip()),
    )
    start = next((at for at, pair in enumerate(zip(prompt, called, strict=False)) if len(set(pair)) > 1), len(prompt))
    called = called[: next((at + 1 for at in range(start, len(called)) if called[at] in template.stop_ids), None)]
    reply = probe.parse(called[:start][-PROMPT_ENDING:], called[start:], TOOLS)
    assert (reply.malformed, reply.message.get("tool_calls")) == (None, [CALL])

    following = template.decode(ids_after(template, called[-1], [RESULT], {"tools": TOOLS}))
    whole, last = rendered(template, [QUESTION, CALLING, RESULT], True), template.decode(called[-1:])
    assert "RESULT42" in following and whole.endswith(following)
    # Nothing is missing in between, and nothing comes twice. OLMo ends a last turn with EOS, and others with a token.
    assert whole.removesuffix(following).endswith(template.decode(called[-6:])) or last == template.tokenizer.eos_token


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_and_its_result_survive_the_template_or_the_refusal_names_the_cause(name):
    template, probe = probed(name)
    if not (refusal := probe.check.refusal):
        return assert_round_trip(template, probe)
    # llama3_1_v2 has no word of tools.
    assert not name.startswith(NEVER_REFUSED) or "tools" not in source_of(name)
    if "ignores tools" in refusal:
        assert "Finds." not in _text_or_nothing(template, [QUESTION], True)
    else:
        assert "cannot write a tool call" in refusal
        assert "Zoë" not in _text_or_nothing(template, [QUESTION, CALLING], False)
    if "QUESTION?" in _text_or_nothing(template, [QUESTION], True):  # Those for images take only lists of parts.
        assert_round_trip(*probed(name, ADD_TOOLS, stops=("<|eot_id|>",)))


def _text_or_nothing(template, chat, generation_prompt):
    try:
        return rendered(template, chat, generation_prompt)
    except Exception:
        return ""


def read(name, completion, tools=TOOLS, **how):
    template, probe = probed(name, **how)
    prompt = template.encode([QUESTION], {"tools": tools}).ids
    return probe.parse(prompt[-PROMPT_ENDING:], template.tokenizer.encode(completion), tools)


def call(**arguments):
    return {"type": "function", "function": {"name": "look_up", "arguments": arguments}}


HERMES = '<tool_call>\n{"name": "look_up", "arguments": {"code": "a"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "completion", "reasoning", "content", "calls"),
    [
        ("qwen3", f"<think>\nHm.\n</think>\n\nSo.\n{HERMES}\n{HERMES}<|im_end|>", "Hm.", "So.", [call(code="a")] * 2),
        ("qwen3", f"<think>\nOr {HERMES}?\n</think>\n\nNo.<|im_end|>", f"Or {HERMES}?", "No.", None),
        ("qwen3", "<think>\nCut o", "Cut o", "", None),
        ("qwen2_5", " <think>Kept</think> as it is. \n<|im_end|>", None, " <think>Kept</think> as it is. \n", None),
        ("qwen2_5", '<tool_call>{"name": "look_up"}<|im_end|>', None, "", [call()]),
        (
            "qwen3_5_think",  # Its prompt has opened the reasoning.
            "Hm.\n</think>\n\n<tool_call>\n<function=look_up>\n<parameter=note>\n  a\nb\n\n</parameter>\n</function>\n"
            "</tool_call><|im_end|>",
            "Hm.",
            "",
            [call(note="  a\nb\n")],
        ),
        (
            "llama3_1",
            '<|python_tag|>{"name": "look_up", "parameters": {"count": 1}}<|eot_id|>',
            None,
            "",
            [call(count=1)],
        ),
        ("llama3_1", '{"name": "Ann", "age": 3}<|eot_id|>', None, '{"name": "Ann", "age": 3}', None),
        (
            "gemma4",
            '<|channel>thought\nHm.<channel|><|tool_call>call:look_up{note:<|"|>a,b:"c"<|"|>}<tool_call|><|tool_response>',
            "Hm.",
            "",
            [call(note='a,b:"c"')],
        ),
        (
            "gptoss",  # The model's own order, which is not the template's.
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.look_up "
            '<|constrain|>json<|message|>{"count": 1}<|call|>',
            "Hm.",
            "",
            [call(count=1)],
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So.<|end|>",
            "Hm.",
            "So.",
            None,
        ),
        ("gptoss", "No channel.", None, "No channel.", None),
        (
            "lfm2_2_5",
            "<|tool_call_start|>[look_up(exact=true), look_up(rows=[-1, {None: 2}])]<|tool_call_end|><|im_end|>",
            None,
            "",
            [call(exact=True), call(rows=[-1, {"null": 2}])],
        ),
    ],
)
def test_what_models_write_is_read(name, completion, reasoning, content, calls):
    reply = read(name, completion)
    found = [reply.message.get(key) for key in ("reasoning_content", "content", "tool_calls")]
    assert (found, reply.malformed) == ([reasoning, content, calls], None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"name": "look_up", "arguments": {"a":</tool_call>'),
        ("qwen3", f"{HERMES}<tool_call>[1]</tool_call>"),
        ("qwen3", "<tool_call></tool_call>"),
        ("qwen3", '<tool_call>{"name": "look_up", "args": {"code": "a"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "look_up", "arguments": {"count": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "look_up", "arguments": {"code": "\\ud800"}}</tool_call>'),
        ("qwen3", f'<tool_call>{{"name": "look_up", "arguments": {{"rows": {"[" * 40}{"]" * 40}}}}}</tool_call>'),
        ("qwen3", f"<tool_call>{'[' * 5000}</tool_call>"),
        ("qwen3_5_nothink", "<tool_call>look_up</tool_call>"),
        ("gemma4", "<|tool_call>look_up<tool_call|>"),
        ("gptoss", "<|channel|>commentary to=functions.look_up json<|message|>{"),
        ("gptoss", "<|channel|>commentary to=functions.look_up<|message|>{}<|end|>" * 2 + "."),
        ("lfm2_2_5", "<|tool_call_start|>[look_up(code=open('x'))]<|tool_call_end|>"),
        ("lfm2_2_5", "<|tool_call_start|>[look_up(rows={1, 2})]<|tool_call_end|>"),
        ("lfm2_2_5", "<|tool_call_start|><|tool_call_end|>"),
    ],
    ids=lambda each: each[:40],
)
def test_a_malformed_call_stays_text_and_gets_a_reason(name, text):
    reply = read(name, text + "</s>")
    assert reply.malformed and reply.message == {"role": "assistant", "content": text}


def test_without_tools_a_call_is_text():
    assert read("qwen3", HERMES, tools=None).message == {"role": "assistant", "content": HERMES}


@pytest.mark.parametrize(
    ("name", "stop", "expected"),
    [
        ("llama3_1", "<|eom_id|>", "<|start_header_id|>ipython"),
        ("glm5", "<|observation|>", "<tool_response>RESULT42"),
        ("gemma4", "<|tool_response>", "response:look_up"),
        ("gemma4", "<turn|>", "<|tool_response>response:look_up"),
    ],
)
def test_a_result_follows_whichever_token_the_model_stopped_at(name, stop, expected):
    template, _ = probed(name, stops=(stop,))
    ids = ids_after(template, template.tokenizer.convert_tokens_to_ids(stop), [RESULT], {})
    assert template.decode(ids).startswith(expected)


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "qwen3", "llama3_1", "smollm2"])
def test_the_result_of_a_call_that_an_environment_has_parsed_itself_reaches_the_ids(name):
    template, _ = probed(name)
    text = template.decode(ids_after(template, 0, [{"role": "tool", "content": "RESULT42"}], {}))
    assert "RESULT42" in text and text[0] == "<"  # The model has not ended its turn, so these ids do.


@pytest.mark.parametrize(
    ("name", "variables", "after_result", "after_user"),
    [
        ("qwen2_5", {}, False, False),
        ("qwen3", {}, False, True),  # It keeps reasoning only since the user's last message.
        ("qwen3", {"enable_thinking": False}, True, True),  # Its prompt has an empty reasoning, which history lacks.
        ("gptoss", {}, False, True),
    ],
)
def test_the_check_says_where_history_is_rewritten(name, variables, after_result, after_user):
    check = probed(name, **variables)[1].check
    assert (check.rewrites_after_result, check.rewrites_after_user) == (after_result, after_user)


OWN_FORMAT = (
    "{{ tools | tojson }}{% for m in messages %}<s>{{ m.content if m.role != 'tool' or results }}"
    "{% for c in m.tool_calls %}@@{{ c.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>{% endif %}"
)


def test_an_unknown_format_is_refused_unless_the_tokenizer_has_a_response_template():
    template = ChatTemplate(tokenizer_for("qwen3"), OWN_FORMAT)
    assert "no known format: '@@{" in ProbedTemplate(template, {"results": True}).check.refusal
    calls = {"open": "@@", "content": "json", "repeats": True, "transform": {"function": "{content}"}}
    template.tokenizer.response_template = {"start_anchor": "<s>", "fields": {"content": {}, "tool_calls": calls}}
    assert ProbedTemplate(template, {"results": True}).check.refusal is None
    assert "cannot show a tool's result" in ProbedTemplate(template, {}).check.refusal


def test_calls_may_be_a_json_list_as_in_mistrals_earlier_templates():
    source = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] "
        "{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>"
        "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )
    template, probe = probed("mistral_medium_3_5", source)
    assert_round_trip(template, probe)
    assert probe.check.call_format == "a JSON list after [TOOL_CALLS]" and probe.check.parallel_calls


def test_added_tools_leave_other_chats_as_they_were_and_are_added_once():
    template, _ = probed("gemma3", ADD_TOOLS)
    chat = [{"role": "system", "content": "Be."}, QUESTION, {"role": "assistant", "content": "So."}, QUESTION]
    assert template.encode(chat, {}).ids == tokenizer_for("gemma3").apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    (checkpoint := tokenizer_for("gemma3")).chat_template = template.source
    assert ChatTemplate(checkpoint, ADD_TOOLS).source == template.source
