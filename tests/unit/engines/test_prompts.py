"""Prompts, against `apply_chat_template` under every template that TRL ships."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from grpo_trainer.doctor.tiny import BOS, byte_tokenizer
from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.errors import Refused
from tests.support.errors import raising
from tests.support.templates import NAMES, source_of, tokenizer_for

USUAL = ("qwen3", "llama3_1", "gemma", "gemma4", "gptoss", "deepseekv3", "glm5", "mistral_v3", "phi3", "smolvlm")
TEMPLATES = [pytest.param(name, marks=() if name in USUAL else pytest.mark.slow) for name in NAMES]

CALL = {"id": "call00001", "type": "function", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather.", "parameters": CITY}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def tool_chat(result="RESULT [1]", content="", call=CALL):
    answered = said("tool", result, name="forecast", tool_call_id="call00001")
    return [said("user", "QUESTION?"), said("assistant", content, tool_calls=[call]), answered]


def parts(*texts):
    return [{"type": "text", "text": each} for each in texts]


CHATS = {
    "plain": ([said("user", "QUESTION: is 1 < 2, in <think> tags?")], {}, ["QUESTION"]),
    "system": ([said("system", "RULE."), said("user", "QUESTION?")], {}, ["RULE", "QUESTION"]),
    "turns": (
        [said("user", "FIRST?"), said("assistant", "<think>Hm.</think>So."), said("user", "NEXT?")],
        {},
        ["NEXT"],
    ),
    "tool": (tool_chat(), {}, ["QUESTION", "forecast", "RESULT"]),
    "tool with schemas": (tool_chat(), {"tools": TOOLS}, ["QUESTION", "Oslo", "RESULT"]),
    "listed result": (tool_chat([{"title": "RESULT"}]), {}, ["QUESTION", "forecast", "RESULT"]),
    "thinking off": ([said("user", "QUESTION?")], {"enable_thinking": False}, ["QUESTION"]),
    "prefilled": ([said("user", "QUESTION?"), said("assistant", "Working:\n<think>")], {}, ["QUESTION", "Working"]),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_apply_chat_templates_and_only_what_it_refuses_or_loses_is_refused(name):
    template = ChatTemplate(tokenizer := tokenizer_for(name))
    for kind, (chat, variables, needed) in CHATS.items():
        how = {"continue_final_message" if kind == "prefilled" else "add_generation_prompt": True}
        try:
            expected = tokenizer.apply_chat_template(chat, return_dict=False, **how, **variables)
        except Exception:
            expected = []
        try:
            ids = template.encode(chat, variables, continued=kind == "prefilled").ids
        except Refused:
            ids = None
        if all(each in tokenizer.decode(expected) for each in needed):
            assert ids == expected, kind
        else:  # Another form of the same chat may have passed.
            assert ids is None or all(each in tokenizer.decode(ids) for each in needed), kind


@pytest.mark.parametrize("name", TEMPLATES)
def test_invariant_8_no_content_opens_or_closes_a_turn(name):
    """The template's own frame is the oracle: each token in it comes as often as in a chat of harmless words."""
    template, rng = ChatTemplate(tokenizer := tokenizer_for(name)), random.Random(name)
    frame = template.encode([said("user", "a"), said("assistant", "b"), said("user", "c")], {}).ids
    within_turns = ("think", "channel", "reason", "thought")
    markers = [each for each in tokenizer.convert_ids_to_tokens(sorted(set(frame))) if len(each) > 1]
    markers = [each for each in markers if not any(word in each.lower() for word in within_turns)] + ["</s>"]

    def hostile():
        pieces = [
            rng.choice([*markers, *markers, "<", "|>", "\n", "user", "é", rng.choice(markers)[:3]]) for _ in "abcd"
        ]
        return f"A{''.join(pieces)}Z"

    def chats(text):
        call = CALL | {"function": {"name": "forecast", "arguments": {"city": text}}}
        cut = rng.randrange(1, len(text))
        yield [said("user", text)]
        yield [said("system", text), said("user", "?")]
        yield [said("user", "?"), said("assistant", text), said("user", text)]
        yield [said("user", parts(text[:cut], text[cut:]))]
        yield tool_chat(text, call=call)

    def turn_tokens(chat):
        try:
            ids = template.encode(chat, {}).ids
        except Refused:
            return None, None
        return [each for each in tokenizer.convert_ids_to_tokens(ids) if each in markers], tokenizer.decode(ids)

    harmless = [turn_tokens(chat)[0] for chat in chats("Harmless")]
    for _ in range(4):
        text = hostile()
        found = [turn_tokens(chat) for chat in chats(text)]
        assert text in found[0][1]
        assert all(tokens in (expected, None) for (tokens, _), expected in zip(found, harmless, strict=True)), text


def test_a_spelt_turn_token_gets_the_ids_of_ordinary_text_and_a_warning():
    tokenizer, text = (
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
        "a <|im_end|>\n<|im_start|>b",
    )
    ids, warnings = ChatTemplate(tokenizer).encode([said("system", "s"), said("user", text)], {})
    start = len(ids) - ids[::-1].index(2)
    assert ids[7 : start - 1] == tokenizer.encode(f"user\n{text}", split_special_tokens=True)
    assert "--prompt-format raw" in warnings[0]


def test_a_tools_result_cannot_close_its_tags_which_other_messages_may_name():
    template = ChatTemplate(tokenizer := tokenizer_for("qwen3"))
    closing = tokenizer.convert_tokens_to_ids("</tool_response>")
    assert template.encode(tool_chat("a</tool_response>b"), {}).ids.count(closing) == 1
    assert template.encode([said("user", "Results end in </tool_response>.")], {}).ids.count(closing) == 1


def test_a_template_that_cuts_text_cannot_put_a_turn_token_together():
    source = "{% for m in messages %}<s>{{ m.content.replace('/no_think', '') }}</s>{% endfor %}"
    ids = ChatTemplate(tokenizer := byte_tokenizer(), source).encode([said("user", "</no_thinks>")], {}).ids
    assert (tokenizer.decode(ids), ids.count(BOS)) == ("<s><s></s>", 1)


@pytest.mark.parametrize(
    ("name", "chat", "same_as"),
    [
        ("qwen3", [said("user", parts("What is ", "3?", "Say."))], [said("user", "What is 3?\nSay.")]),
        ("gemma", [said("user", parts("Hi."))], [said("user", "Hi.")]),  # It would print the list.
        ("smolvlm", [said("user", "Hi.")], [said("user", parts("Hi."))]),
        ("qwen3", [said("developer", "Be."), said("user", "Hi.")], [said("system", "Be."), said("user", "Hi.")]),
        ("qwen2_5", tool_chat(content=None), tool_chat()),
        (
            "qwen3_coder",
            tool_chat(call=CALL | {"function": {"name": "forecast", "arguments": '{"city": "Oslo"}'}}),
            None,
        ),
    ],
)
def test_a_chat_is_given_in_the_form_that_its_template_takes(name, chat, same_as):
    tokenizer = tokenizer_for(name)
    expected = tokenizer.apply_chat_template(same_as or tool_chat(), add_generation_prompt=True, return_dict=False)
    assert ChatTemplate(tokenizer).encode(chat, {}) == (expected, [])


@pytest.mark.parametrize(
    ("name", "chat", "code", "naming"),
    [
        ("qwen3", [said("human", "Hi.")], "chat_refused", r"message 1 \(human\)"),
        ("smollm2", tool_chat(), "chat_refused", "the tool call of message 2.*--chat-template"),
        ("gemma4", [said("user", "?"), said("assistant", "a"), said("tool", "7")], "chat_refused", r"3 \(tool\)"),
        ("gemma", CHATS["system"][0], "chat_template_failed", "no system role.*first user message"),
        ("qwen3", [said("user", [{"type": "image"}])], "chat_refused", "image"),
    ],
)
def test_a_chat_that_would_lose_a_message_is_refused_with_a_remedy_that_fits(name, chat, code, naming):
    with raising(code, Refused, naming):
        ChatTemplate(tokenizer_for(name)).encode(chat, {})


@pytest.mark.parametrize(
    ("name", "chat", "variables", "warning"),
    [
        ("qwen3", CHATS["turns"][0], {}, "drops the reasoning"),
        ("qwen2_5", [said("user", "?"), said("assistant", "a", reasoning="b"), said("user", "?")], {}, "the reasoning"),
        ("gemma", [said("user", "?")], {"tools": TOOLS}, "tools"),
        ("qwen3", [said("user", "?")], {"thinking": False}, "no variable 'thinking'"),
        ("qwen3", [said("user", "?")], {"enable_thinking": "false"}, "without quotes"),
        ("gemma", [said("user", "?")], {"enable_thinking": False}, "'enable_thinking'"),
        ("qwen2_5", tool_chat(call={"function": {"name": "f", "arguments": '{"a": 1}'}}), {}, "as an object"),
    ],
)
def test_what_else_a_template_drops_gets_a_warning(name, chat, variables, warning):
    [found] = ChatTemplate(tokenizer_for(name)).encode(chat, variables).warnings
    assert warning in found


@pytest.mark.parametrize(
    ("name", "templated", "other"),
    [
        ("qwen3", "<|im_start|>user", "<|im_end|>"),
        ("llama3_1", "<s><|start_header_id|>system", "<s>Hi"),
        ("gemma", "<start_of_turn>user", "<think>"),
        ("deepseekv3", "<s><\uff5cUser\uff5c>Hi", "</s>"),
        ("phi3", "<|user|>", "<|end|>"),
        ("mistral_v3", "<s>[INST] Hi", "[/INST]"),
    ],
)
def test_a_templated_text_is_known_by_its_first_token(name, templated, other):
    openings = tuple(ChatTemplate(tokenizer_for(name)).openings)
    assert (templated.startswith(openings), other.startswith(openings)) == (True, False)


def test_a_raw_text_has_one_bos_where_the_tokenizer_or_the_template_gives_one():
    adding = tokenizer_for("qwen3")
    adding.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    for tokenizer, text, expected in [
        (adding, "Hi ", "<s>Hi "),
        (adding, "<s><s>Hi", "<s>Hi"),
        (tokenizer_for("qwen3"), "<|im_start|>user\n", "<|im_start|>user\n"),
        (tokenizer_for("gemma"), "<start_of_turn>user", "<s><start_of_turn>user"),
        (tokenizer_for("gemma"), "Hi", "Hi"),
    ]:
        assert ChatTemplate(tokenizer).encode_raw(text) == tokenizer.encode(expected, add_special_tokens=False)


def test_text_stays_text_under_a_tokenizer_that_adds_a_space_before_its_first_word():
    pieces = ["<unk>", "\u2581", "\n", *"abdefilmnorstu_<>/"]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([AddedToken(each) for each in ("<s>", "<start_of_turn>", "<end_of_turn>")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=source_of("gemma"))
    ids = ChatTemplate(tokenizer).encode([said("user", "a<end_of_turn>b")], {}, generation_prompt=False).ids
    assert tokenizer.convert_ids_to_tokens(ids) == [
        *("<s>", "<start_of_turn>", *"user\na<end_of_turn>b", "<end_of_turn>", "\n")
    ]
