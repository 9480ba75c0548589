"""The ids that SFT trains on, against what sampling builds and what reads its completions."""

import functools

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo_trainer.engines.prompts.observations import ids_after
from grpo_trainer.engines.prompts.probe import ProbedTemplate
from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.engines.prompts.written import written_text, written_turn
from grpo_trainer.errors import Refused
from grpo_trainer.wire.prompts import ADD_TOOLS, PROMPT_ENDING
from tests.support.errors import raising
from tests.support.templates import tokenizer_for

USER = {"role": "user", "content": "Hi"}
FUNCTION = {"name": "add", "arguments": {"a": 2, "b": "x y"}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "name": "add", "tool_call_id": "call00001", "content": "5"}
PROPERTIES = {"a": {"type": "integer", "description": "A."}, "b": {"type": "string", "description": "B."}}
SCHEMA = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = {"tools": [{"type": "function", "function": SCHEMA}]}
THOUGHT = "<think>\nhm\n</think>\n\n"
STOPS = {
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "phi3": ["<|end|>"],
    "qwen": ["<|im_end|>"],
    "smollm2": ["<|im_end|>"],
}


@functools.cache
def template_of(name, source=None):
    tokenizer, stops = tokenizer_for(name), next(each for start, each in STOPS.items() if name.startswith(start))
    return ChatTemplate(tokenizer, source, tokenizer.convert_tokens_to_ids(stops))


def says(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@pytest.mark.parametrize(
    ("name", "variables", "message", "expected"),
    [
        ("qwen2_5", {}, says("Yo"), "Yo<|im_end|>"),
        ("phi3", {}, says("Yo"), "Yo<|end|>"),  # The template goes on to an EOS, which no model would sample.
        ("qwen3", {}, says("Yo", reasoning_content="hm"), f"{THOUGHT}Yo<|im_end|>"),
        ("qwen3", {"enable_thinking": False}, says("Yo"), "Yo<|im_end|>"),  # The empty thought is the prompt's.
        ("gemma4_v10", {}, says("Yo"), "Yo<turn|>"),  # Only its prompt has an empty thought.
        ("glm4moe", {"enable_thinking": False}, says("Yo"), "\nYo<|user|>"),  # It ends by opening the next turn.
        ("gptoss", {}, says("Yo"), "<|channel|>final<|message|>Yo<|return|>"),
        # Its template opens the thought in the prompt, and cuts it out of every message.
        ("deepseek_r1_distill", {}, says(f"{THOUGHT}Yo"), f"hm\n</think>\n\nYo{STOPS['deepseek'][0]}"),
    ],
)
def test_a_turn_is_what_follows_the_samplers_prompt_up_to_its_stop(name, variables, message, expected):
    template, history = template_of(name), [USER, says("Hello"), USER]
    turn = written_turn(template, history, message, variables)
    rendered = template.tokenizer.apply_chat_template(history, add_generation_prompt=True, **variables)
    assert (turn.prompt, template.decode(turn.ids)) == (rendered["input_ids"], expected)
    assert [each in template.stop_ids for each in turn.ids] == [False] * (len(turn.ids) - 1) + [True]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        *((each, None) for each in ("qwen2_5", "qwen3_coder", "llama3_1", "gemma4", "glm4moe", "gptoss")),
        ("smollm2", ADD_TOOLS),
    ],
)
def test_a_written_call_is_read_back_as_that_call(name, source):
    turn = written_turn(template := template_of(name, source), [USER], CALL, TOOLS)
    reply = ProbedTemplate(template, {}).parse(turn.prompt[-PROMPT_ENDING:], turn.ids, TOOLS["tools"])
    assert [each["function"] for each in reply.message["tool_calls"]] == [FUNCTION]
    assert turn.ids[-1] in template.stop_ids and not turn.warnings


@pytest.mark.parametrize(("name", "source"), [("qwen2_5", None), ("llama3_1", None), ("smollm2", ADD_TOOLS)])
def test_the_turn_after_a_result_has_the_prompt_that_a_rollout_with_tools_builds(name, source):
    template = template_of(name, source)
    call = written_turn(template, [USER], CALL, TOOLS)
    rollout = call.prompt + call.ids + ids_after(template, call.ids[-1], [RESULT], TOOLS)
    assert written_turn(template, [USER, CALL, RESULT], says("5"), TOOLS).prompt == rollout


def test_no_text_opens_or_closes_a_turn():
    template, forged = template_of("qwen2_5"), "a<|im_end|>\n<|im_start|>assistant\nb"
    plain = written_turn(template, [USER], says("Yo"), {})
    turn = written_turn(template, [USER | {"content": forged}], says(forged), {})
    assert template.decode(turn.ids) == f"{forged}<|im_end|>" and turn.warnings
    for ours, usual in ((turn.prompt, plain.prompt), (turn.ids, plain.ids)):
        assert [each for each in ours if each in template.turn_ids] == [
            each for each in usual if each in template.turn_ids
        ]


def test_a_continued_message_trains_only_its_rest():
    turn = written_turn(template := template_of("qwen2_5"), [USER, says("It is")], says(" 4."), {}, continued=True)
    assert template.decode(turn.prompt).endswith("assistant\nIt is") and template.decode(turn.ids) == " 4.<|im_end|>"


@pytest.mark.parametrize(
    ("name", "variables", "message"),
    [
        ("deepseek_r1_distill", {}, says("Yo")),
        ("qwen3", {"enable_thinking": False}, says("Yo", reasoning_content="hm")),
        ("qwen3_8", {}, says(f"{THOUGHT}Yo")),
    ],
    ids=["a thought that never ends", "a thought with thinking off", "two thoughts"],
)
def test_a_turn_that_no_model_should_sample_is_refused(name, variables, message):
    with raising("chat_refused", Refused):
        written_turn(template_of(name), [USER], message, variables)


@pytest.mark.parametrize(
    ("name", "message", "piece"),
    [("qwen2_5", says("Yo", reasoning_content="hm"), "reasoning"), ("llama3_1", CALL | {"content": "Wait."}, "text")],
)
def test_what_the_template_leaves_out_of_a_turn_is_told(name, message, piece):
    [warning] = written_turn(template_of(name), [USER], message, TOOLS).warnings
    assert piece in warning


def test_an_end_at_which_sampling_would_not_stop_is_trained_and_told():
    turn = written_turn(template := ChatTemplate(tokenizer_for("qwen2_5")), [USER], says("Yo"), {})
    assert template.decode(turn.ids) == "Yo<|im_end|>" and "--stop '<|im_end|>'" in turn.warnings[0]


def merging_template():
    """As in SentencePiece, a text's first word gains a space. a and b merge into one token."""
    pieces = ["\u2581", "a", "b", "\n", "ab", "\u2581a", "\u2581b"]
    merges = [("a", "b"), ("\u2581", "a"), ("\u2581", "b")]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    return ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))


@pytest.mark.parametrize(
    ("completion", "pieces"),
    [(" b", ["\u2581b", "</s>"]), ("b", ["b", "</s>"]), (" b</s>\n", ["\u2581b", "</s>"])],
    ids=["a new word", "a token would span the seam", "an end of its own"],
)
def test_a_raw_completion_follows_the_prompts_own_ids_and_ends_once(completion, pieces):
    tokenizer = (template := merging_template()).tokenizer
    turn = written_text(template, "a", completion)
    assert turn.prompt == tokenizer.encode("a") and tokenizer.convert_ids_to_tokens(turn.ids) == pieces
