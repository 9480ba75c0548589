"""An adapter that peft made, as --model and as grpo-merge's input. The reference is the model that saved it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, ProcessorMixin

from grpo_trainer.base.adapter_files import require_model_or_adapter
from grpo_trainer.base.model_files import base_of, require_model
from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import MergeConfig, RunConfig, TrainConfig
from grpo_trainer.loop import make_learner
from grpo_trainer.model.lora import served_tensors
from grpo_trainer.model.merge import merge
from grpo_trainer.runs.checkpoints import Progress, read_checkpoint
from grpo_trainer.runs.prompting import save_prompting
from grpo_trainer.trainer.checkpoint import restore, save_checkpoint
from grpo_trainer.wire.episodes import Sample
from grpo_trainer.wire.prompts import Prompting
from tests.support.adapters import NEW_TOKEN, TEMPLATE, save_adapter
from tests.support.errors import raising
from tests.support.learning import config_of, samples_of, step_groups
from tests.support.models import VOCAB_SIZE, gap, load, plain_logprobs, save_random_model

PROMPT, ANSWER = [5, 6, NEW_TOKEN, 7], [8, 9, 10, 11, 12]
SAMPLE = Sample(PROMPT + ANSWER, range(len(PROMPT), len(PROMPT + ANSWER)))
EMBEDDINGS = {"modules_to_save": ["embed_tokens", "lm_head"]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(tmp_path / "sft")


@torch.no_grad()
def apart(model, other, prompt=PROMPT, answer=ANSWER):
    return gap(model, prompt, answer, plain_logprobs(other, prompt, answer).tolist())


def edit_settings(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_run_goes_on_from_the_adapter_which_stays_its_reference_also_after_a_resume(model_folder, folder, tmp_path):
    sft = save_adapter(folder, model_folder("llama"))
    learner, _ = make_learner(folder, lr=1e-2, kl_coef=0.1)
    assert apart(learner.model.module, sft) < 1e-6 and apart(sft, load(model_folder("llama"))) > 0.1

    learner.forward_backward(*samples_of(step_groups(sft), config_of(kl_coef=0.1), learner), 1)
    learner.optimizer_step()
    saved = tmp_path / "run/adapter_step_1"
    save_checkpoint(learner, Progress.at_start(config := parse(TrainConfig, "", ["--model", folder])), saved)
    resumed, _ = make_learner(folder, lr=1e-2, kl_coef=0.1)
    restore(resumed, read_checkpoint(saved, config))
    for each in (learner, resumed):
        assert gap(sft, PROMPT, ANSWER, each.reference_logprobs([SAMPLE])[0].tolist()) < 1e-5
        assert apart(each.model.module, load(saved)) < 1e-6 and apart(each.model.module, sft) > 0.1

    tokenizer = AutoTokenizer.from_pretrained(saved)
    assert (tokenizer.chat_template, tokenizer.eos_token_id) == (TEMPLATE, NEW_TOKEN)
    assert base_of(str(saved)) == model_folder("llama")
    save_adapter(folder, model_folder("llama"), lora_alpha=6, init_lora_weights="gaussian")
    with raising("cannot_resume", naming="began from other weights"):
        read_checkpoint(saved, config)


@pytest.mark.parametrize("settings", [{"use_rslora": True}, {"lora_alpha": 2.5, "layers_to_transform": [1]}])
def test_the_served_tensors_hold_the_adapters_own_scale(model_folder, folder, settings):
    sft = save_adapter(folder, model_folder("llama"), **settings)
    served = served_tensors(make_learner(folder)[0].model.module)
    a, b = (served[f"base_model.model.model.layers.1.mlp.down_proj.lora_{side}.weight"] for side in "AB")
    torch.testing.assert_close(b @ a, sft.model.model.layers[1].mlp.down_proj.get_delta_weight("default"))


@pytest.mark.parametrize("text_only", [False, True])
def test_an_adapter_fits_a_wrapped_model_whichever_class_loaded_it(model_folder, folder, text_only):
    """On the whole Gemma 3, q_proj is in the tower too. Qwen3.5 is often loaded without its wrapper."""
    base = model_folder("qwen3_5" if text_only else "gemma3_wrapped")
    sft = save_adapter(folder, AutoModelForCausalLM.from_pretrained(base) if text_only else base)
    assert any("language_model" in name for name in load_file(f"{folder}/adapter_model.safetensors")) != text_only
    assert apart(make_learner(folder)[0].model.module, sft) < 1e-5
    merge(MergeConfig(adapter=Path(folder), output=Path("merged")))
    assert apart(load("merged"), sft) < 1e-4 < apart(load(base), sft) / 100
    assert AutoTokenizer.from_pretrained("merged").chat_template == TEMPLATE


def test_an_adapter_that_changes_a_tower_is_refused_and_merges_whole(model_folder, folder):
    sft = save_adapter(folder, base := model_folder("gemma3_wrapped"))
    for name, parameter in sft.named_parameters():
        if "vision" in name and ".lora_B." in name:
            parameter.data.normal_()
    sft.save_pretrained(folder)
    with raising("merge_first", naming="changes a tower"):
        make_learner(folder)
    with raising("adapter_unmergeable", naming="quantised base"):
        merge(MergeConfig(adapter=Path(folder), output=Path("merged"), load_in_4bit=True))

    merge(MergeConfig(adapter=Path(folder), output=Path("merged")))
    torch.testing.assert_close(load("merged").state_dict(), sft.merge_and_unload().state_dict())
    keys = json.loads(Path("merged/model.safetensors.index.json").read_text())["weight_map"].keys()
    assert keys == load_file(f"{base}/model.safetensors").keys()


def test_a_processor_reads_the_template_that_was_trained_with(folder, tmp_path):
    """Gemma 3 is published with a chat_template.json, which a processor prefers to the tokenizer's file."""

    def template_of(model):
        return ProcessorMixin.get_processor_dict(model)[0]["chat_template"]

    base = save_random_model(tmp_path / "base", "gemma3_wrapped")
    Path(base, "chat_template.json").write_text(json.dumps({"chat_template": "With images"}))
    save_adapter(folder, base, tokenizer=False)
    merge(MergeConfig(adapter=Path(folder), output=Path("plain")))
    assert template_of("plain") == "With images"
    save_prompting(Prompting(chat_template="From the flag"), Path("plain"))
    assert template_of("plain") == "From the flag"
    save_adapter(folder, base)
    merge(MergeConfig(adapter=Path(folder), output=Path("own")))
    assert template_of("own") == TEMPLATE


@pytest.mark.parametrize("family", ["gemma3_wrapped", "deepseek_v3"])
def test_a_merge_in_16_bits_says_so_in_its_config_and_keeps_a_routers_bias_exact(model_folder, folder, family):
    save_adapter(folder, base := model_folder(family), target_modules=["o_proj"])
    merge(MergeConfig(adapter=Path(folder), output=Path("merged"), dtype="bfloat16"))
    assert AutoConfig.from_pretrained("merged").dtype == torch.bfloat16
    before, after = (load(each).state_dict() for each in (base, "merged"))
    for name in (each for each in before if "o_proj" not in each and "vision" not in each and "modal" not in each):
        exact = name.endswith("correction_bias")
        assert torch.equal(after[name], before[name] if exact else before[name].bfloat16().float()), name


def test_the_adapter_sets_the_flags_and_others_are_refused(model_folder, folder):
    save_adapter(folder, model_folder("llama"))
    for kind, word in ((RunConfig, "--model"), (TrainConfig, "--model-name")):
        config = parse(kind, "grpo", [word, folder, "--lora-r", "4"])
        assert config.uses_lora and config.optimization.lr == 3e-5
        assert (config.lora.lora_alpha, config.lora.lora_target_modules) == (6, ("down_proj", "q_proj"))
    for flag in ("--lora-r=16", "--lora-alpha=32", "--lora-target-modules=q_proj", "--lora-layer-indices=0"):
        with raising("flags_conflict", naming=flag.partition("=")[0]):
            parse(RunConfig, "grpo-run", [f"--model={folder}", flag])
    with raising("merge_first", naming="grpo-merge"):
        parse(RunConfig, "grpo-run", [f"--model={folder}", "--weight-bridge-mode=shared_vllm"])
    with raising("merge_first", naming="grpo-merge"):  # As for a reward model, which would lose the adapter.
        require_model(folder)
    with raising("cannot_resume", naming="give it as --model"):
        read_checkpoint(Path(folder), config_of(model_name=model_folder("llama")))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"grown_by": 2, **EMBEDDINGS}),
        ("llama", {"grown_by": 2, **EMBEDDINGS}),  # Its head is tied, until the adapter replaces it.
        ("llama", {"grown_by": 2}),
        ("llama", {"grown_by": 2, "trainable_token_indices": [VOCAB_SIZE, VOCAB_SIZE + 1]}),
        ("qwen2", {"grown_by": 2, "target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("qwen2", {"use_dora": True}),
        ("qwen2", {"bias": "lora_only"}),
        ("qwen2", {"rank_pattern": {"q_proj": 2}}),
        ("qwen2", {"init_lora_weights": "pissa"}),
    ],
)
def test_what_no_engine_serves_is_refused_and_merges_whole(model_folder, folder, family, settings):
    sft = save_adapter(folder, model_folder(family), **settings)
    with raising("merge_first", naming=f"grpo-merge --adapter {folder}"):
        require_model_or_adapter(folder)

    merge(MergeConfig(adapter=Path(folder), output=Path("merged")))
    merged, tokenizer = load("merged"), AutoTokenizer.from_pretrained("merged")
    last = VOCAB_SIZE + settings.get("grown_by", 0) - 1
    assert merged.config.vocab_size == last + 1 and apart(merged, sft, [*PROMPT, last], [last, *ANSWER]) < 1e-4
    assert tokenizer.chat_template == TEMPLATE and NEW_TOKEN in merged.generation_config.eos_token_id
    assert tokenizer.get_vocab() == AutoTokenizer.from_pretrained(folder).get_vocab()


def test_a_template_that_was_saved_without_a_tokenizer_is_kept(model_folder, folder):
    save_adapter(folder, model_folder("llama"), tokenizer=False)
    Path(folder, "chat_template.jinja").write_text("{{ messages[0].content }}!")
    merge(MergeConfig(adapter=Path(folder), output=Path("merged")))
    make_learner(folder)[0].save("trained")
    for each in ("merged", "trained"):
        assert AutoTokenizer.from_pretrained(each).chat_template == "{{ messages[0].content }}!"


def test_a_relative_base_is_found_from_another_folder(model_folder, folder, tmp_path, monkeypatch):
    save_adapter(folder, shutil.copytree(model_folder("llama"), "base"))
    assert base_of(folder) == "base"
    monkeypatch.chdir("/")
    assert base_of(folder) == str(tmp_path / "base")
    edit_settings(folder, base_model_name_or_path="/content/drive/base")
    with raising("model_not_found", naming="adapter_config.json"):
        require_model_or_adapter(folder)


@pytest.mark.parametrize("other", [{"num_hidden_layers": 3}, {"num_hidden_layers": 1}, {"intermediate_size": 64}])
def test_an_adapter_does_not_start_on_another_base(model_folder, folder, tmp_path, other):
    save_adapter(folder, model_folder("llama"))
    edit_settings(folder, base_model_name_or_path=save_random_model(tmp_path / "other", "llama", **other))
    with raising("adapter_base_differs"):
        make_learner(folder)


def test_damaged_files_are_refused_by_name(model_folder, folder):
    save_adapter(folder, model_folder("llama"))
    tensors = load_file(weights := Path(folder, "adapter_model.safetensors"))
    save_file({name: each / 0 for name, each in tensors.items()}, weights)
    for spoil in (lambda: None, lambda: weights.write_bytes(weights.read_bytes()[:-9]), weights.unlink):
        spoil()
        with raising("adapter_damaged"):
            make_learner(folder)
        with raising("adapter_damaged"):
            merge(MergeConfig(adapter=Path(folder), output=Path("merged")))
    for text in ("", "[]", "{}", '"peft_type"'):
        Path(folder, "adapter_config.json").write_text(text)
        with raising("not_an_adapter"):
            require_model_or_adapter(folder)
