"""The flags that shape a prompt, on both engines, as the ids that were trained on show them."""

import json
import logging
import shutil

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from grpo_trainer.doctor.tiny import BOS, EOS, byte_tokenizer
from grpo_trainer.envs.sampler import _TEXT_SETTINGS
from grpo_trainer.net.async_client import AsyncClient, open_session
from tests.support.errors import raising
from tests.support.in_process import InProcess, running_task
from tests.support.models import SECOND_EOS, save_random_model
from tests.support.roles import read_metrics
from tests.support.templates import FOLDER, source_of
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS

pytestmark = pytest.mark.anyio
QWEN3, TOKENIZER = str(FOLDER / "qwen3.jinja"), byte_tokenizer()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILLED = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Well, "}]


@pytest.fixture
def posed(tmp_path, caplog):
    """The ids of each row's prompt."""
    caplog.set_level(logging.INFO, "grpo_trainer")

    async def posed(server, *rows, **flags):
        (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps(row | {"answer": 1}) for row in rows))
        async with open_session() as session:
            client = server if isinstance(server, InProcess) else AsyncClient(session, "it", server.url)
            async with running_task(client, data=str(data), **flags) as (task, runner):
                samples = [(await runner.scored_group(each, 1, 1)).episodes[0].samples[0] for each in task.train]
        return [sample.tokens[: sample.positions[0]].tolist() for sample in samples]

    return posed


async def test_a_template_its_variables_and_a_rows_own_reach_the_model(server, posed):
    tools = [{"type": "function", "function": {"name": "f"}}]
    rows = {"prompt": "A"}, {"prompt": "B", "tools": tools, "chat_template_kwargs": {"enable_thinking": True}}
    found = await posed(server, *rows, chat_template=QWEN3, chat_template_kwargs='{"enable_thinking": false}')
    how = {"chat_template": source_of("qwen3"), "add_generation_prompt": True, "return_dict": False}
    assert found == [
        TOKENIZER.apply_chat_template([{"role": "user", "content": "A"}], enable_thinking=False, **how),
        TOKENIZER.apply_chat_template([{"role": "user", "content": "B"}], tools=tools, **how),
    ]
    assert ["</think>" in TOKENIZER.decode(each) for each in found] == [True, False]


async def test_a_file_is_raw_only_if_every_prompt_is_templated(server, posed, caplog):
    [ids] = await posed(server, {"prompt": "<s>Hi.</s><s> "})
    assert (TOKENIZER.decode(ids), ids.count(BOS), "taken as raw" in caplog.text) == ("<s>Hi.</s><s> ", 2, True)
    forging, _ = await posed(server, {"prompt": "<s>Hi.</s><end>"}, {"prompt": "Hi."})
    assert TOKENIZER.decode(forging) == "<s><s>Hi.</s><end></s><s>" and "--prompt-format raw" in caplog.text
    assert [each for each in forging if each >= BOS] == [BOS, EOS, BOS]


async def test_gsm8k_writes_no_instruction_into_the_assistants_turn(embedded_server, posed):
    with raising("flags_conflict"):
        await posed(embedded_server, {"prompt": "<s>Hi.</s><s> "}, env="gsm8k")


async def test_graders_get_no_start_of_a_sequence_and_no_end_of_turn(server):
    for token in (BOS, EOS, SECOND_EOS):
        _, reply = server.generate([BOS], max_tokens=2, logit_bias={token: 100}, stop=["x"], **_TEXT_SETTINGS)
        assert reply["text"] == [""]


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def test_graders_get_special_tags_and_no_padding(start, tmp_path, engine):
    model, tokenizer = save_random_model(tmp_path / "model", "llama"), byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<think>"]})
    tokenizer.save_pretrained(model)
    server = start("grpo-serve", model=model, engine=engine).ready()
    for token, text in (("<think>", "<think><think>"), ("<pad>", "")):
        forced = {tokenizer.convert_tokens_to_ids(token): 100}
        assert server.generate([BOS], max_tokens=2, logit_bias=forced, **_TEXT_SETTINGS)[1]["text"] == [text]


async def test_graders_get_no_half_of_a_character_before_the_end_of_turn(server):
    first_byte, _ = TOKENIZER.encode("é", add_special_tokens=False)
    forced = {"temperature": 0, "min_tokens": 1, "logit_bias": {first_byte: 50, EOS: 100}}
    _, reply = server.generate([BOS], **forced | _TEXT_SETTINGS)
    assert (reply["token_ids"], reply["text"]) == ([[first_byte, EOS]], [""])
    assert server.generate([BOS], **forced)[1]["text"] == [""]


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"prompt": "A: "}, {"prompt_format": "raw"}, "A: "),
        ({"prompt": "A: "}, {"prompt_format": "raw", "system_prompt": "Be."}, "Be.\n\nA: "),
        ({"prompt": PREFILLED}, {"prompt_format": "continue"}, "<s>Hi.</s><s>Well, "),
        ({"prompt": "Hi."}, {"prompt_format": "continue"}, "<s>Hi.</s><s>"),
        ({"prompt": "<s>Hi."}, {"prompt_format": "chat"}, "<s><s>Hi.</s><s>"),
    ],
)
async def test_each_prompt_format(row, flags, expected, posed, model_folder):
    assert TOKENIZER.batch_decode(await posed(InProcess(model_folder("llama")), row, **flags)) == [expected]


async def test_a_chat_that_the_template_loses_is_refused_before_any_is_sampled(posed, model_folder):
    server, chat = InProcess(model_folder("llama")), [{"role": "system", "content": "Be."}, *PREFILLED[:1]]
    with raising("chat_template_failed", naming="line 2.*no system role"):
        await posed(server, {"prompt": "Fine."}, {"prompt": chat}, chat_template=str(FOLDER / "gemma.jinja"))
    assert "/generate" not in server.paths


async def test_a_stop_string_ends_a_lone_turn_and_stays_in_the_completion(model_folder):
    letters = tuple("abcdefghijklmnopqrstuvwxyz")
    async with running_task(InProcess(model_folder("llama")), stop=letters, max_new_tokens=200) as (task, runner):
        group = await runner.scored_group(task.train[0], 4, 1)
    texts = [each.messages[-1]["content"] for each in group.episodes]
    assert all(text.endswith(letters) and not set(text[:-1]) & set(letters) for text in texts)


@pytest.fixture
def without_template(tmp_path):
    def copy(folder):
        shutil.copytree(folder, base := tmp_path / "base")
        (base / "chat_template.jinja").unlink()
        return base

    return copy


async def test_a_model_without_a_template_gets_raw_text(posed, model_folder, without_template, caplog):
    server = InProcess(without_template(model_folder("llama")))
    assert TOKENIZER.batch_decode(await posed(server, {"prompt": "1, 2, "})) == ["1, 2, "] and "raw" in caplog.text
    with raising("chat_template_missing"):
        await posed(server, {"prompt": "Hi."}, prompt_format="chat")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["lora_only", "shared_vllm"])
def test_a_checkpoint_keeps_its_prompts_flags_and_is_evaluated_under_them(mode, start, model_folder, tmp_path):
    (tmp_path / "own.jinja").write_text(template := "{{ word }}{% for m in messages %}{{ m.content }}{% endfor %}")
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": PREFILLED}))
    task = {"data": "data.jsonl", "reward": f"{ENVIRONMENTS}:noted_noise", "engine": "transformers"}
    flags = {"chat_template": "own.jinja", "chat_template_kwargs": '{"word": "W"}', "prompt_format": "continue"}
    flags |= {"model": model_folder("llama"), "weight_bridge_mode": mode, "training_steps": 1}
    start("grpo-run", **task | flags | SAMPLING | SMALL_STEPS).succeeds()
    [saved] = (tmp_path / "run").glob("*step_1")
    assert AutoTokenizer.from_pretrained(saved).chat_template == template
    # "WHi.Well, " has 10 tokens, and the other prompt 11. Without any one of the flags, both would fit, or neither.
    longer = [PREFILLED[0], {"role": "assistant", "content": "Well,  "}]
    (tmp_path / "held.jsonl").write_text("\n".join(json.dumps({"prompt": each}) for each in (PREFILLED, longer)))
    (evaluation := start("grpo-eval", model=saved, eval_data="held.jsonl", max_prompt_tokens=10, **task)).succeeds()
    assert "1 of 2 held-out prompts are too long" in evaluation.output


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_smollm_without_its_template_trains_on_raw_prompts(engine, start, tmp_path):
    shutil.copytree(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"]), tmp_path / "smol")
    settings = json.loads((path := tmp_path / "smol/tokenizer_config.json").read_text())
    path.write_text(json.dumps({name: value for name, value in settings.items() if name != "chat_template"}))
    (tmp_path / "data.csv").write_text('prompt,answer\n"3 + 4 =",7\n"2 + 2 =",4\n')
    flags = {"data": "data.csv", "reward": f"{ENVIRONMENTS}:noise", "training_steps": 2, "max_staleness": 0, "lr": 1e-5}
    run = start("grpo-run", model="smol", engine=engine, max_model_len=256, **SAMPLING | SMALL_STEPS | flags)
    run.succeeds(900)
    steps, _ = read_metrics(tmp_path / "run")
    assert [each["weight_version"] for each in steps] == [1, 2] and "prompts are raw text" in run.output
    assert max(each["policy/logprob_gap_max"] for each in steps) < 1e-3
