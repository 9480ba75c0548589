"""Models whose files are not laid out as they are in memory: multimodal wrappers, and experts."""

import json
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo_trainer.config.training import LoraOptions
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.model import storage
from grpo_trainer.model.loading import distinct_tensors, load_model
from grpo_trainer.model.logprobs import Scorer
from grpo_trainer.model.model import Model
from grpo_trainer.model.packers import TreePacker
from grpo_trainer.model.plan.survey import shape_of
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.runs.checkpoints import Progress, read_checkpoint
from grpo_trainer.trainer.checkpoint import restore, save_checkpoint
from grpo_trainer.trainer.learner import Learner
from tests.support.errors import raising
from tests.support.learning import config_of, learn, step_groups
from tests.support.models import PROCESSOR_FILES, WRAPPERS, load, save_random_model
from tests.support.ranks import fill_adapter
from tests.support.training import nudge

IDS = torch.arange(30)[None]


def stored_tensors(folder):
    return {key: each for path in Path(folder).glob("*.safetensors") for key, each in load_file(path).items()}


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapper_is_saved_as_it_was_published_with_only_its_language_model_changed(model_folder, family, tmp_path):
    model = Model.load(ModelSpec(base := model_folder(family)), Ranks())
    for parameter in model.trained_parameters().values():
        nudge(parameter)
    model.save(tmp_path)

    before, after = stored_tensors(base), stored_tensors(tmp_path)
    assert before.keys() == after.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    language = {key for key in before if "language_model" in key or "lm_head" in key}
    assert changed == {key for key in language if not key.endswith("layer_scalar")} and language < before.keys()
    assert all((tmp_path / name).read_bytes() == Path(base, name).read_bytes() for name in PROCESSOR_FILES)
    whole = load(tmp_path)
    assert whole.config.architectures == json.loads(Path(base, "config.json").read_text())["architectures"]
    torch.testing.assert_close(whole(IDS).logits, model.module(IDS).logits)
    scorer = Scorer(model.module)
    assert scorer.chunks and scorer.packs and isinstance(scorer.packer, TreePacker)


@pytest.mark.parametrize("family", ["gemma3_wrapped", "gemma4"])
def test_an_adapter_leaves_the_towers_alone_also_on_the_whole_model(model_folder, family, tmp_path):
    model = Model.load(ModelSpec(model_folder(family), lora=LoraOptions()), Ranks())
    fill_adapter(model.module)
    model.save(tmp_path)
    whole = load(tmp_path)
    assert {name for name, _ in whole.named_parameters() if ".lora_" in name} == set(model.trained_parameters())
    torch.testing.assert_close(whole(IDS).logits, model.module(IDS).logits)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3", "gemma3_wrapped"])
def test_a_rank_reads_its_rows_of_every_tensor_without_loading_the_model(model_folder, family, monkeypatch):
    model = load_model(folder := model_folder(family), torch.float32)
    monkeypatch.setattr(storage, "load_model", None)
    halves = {name: each[len(each) // 2 :] for name, each in distinct_tensors(model).items()}
    parts = {
        name: (torch.zeros_like(halves[name]), (len(each) // 2, *[0] * (each.ndim - 1)))
        for name, each in distinct_tensors(model).items()
    }
    storage.StoredWeights(folder, model, parts).restore()
    torch.testing.assert_close({name: part for name, (part, _) in parts.items()}, halves, rtol=0, atol=0)


def test_experts_are_read_in_the_order_of_their_numbers_and_a_swap_is_seen(tmp_path):
    model = load_model(folder := save_random_model(tmp_path, "qwen3_moe", num_experts=12), torch.float32)
    stored = storage.StoredWeights(folder, model, storage.shards_of(model))
    stored.verify()
    stack = model.model.layers[1].mlp.experts.down_proj.data
    stack[[2, 10]] = stack[[10, 2]]
    with raising("weights_differ", naming=r"layers\.1\.mlp\.experts\.down_proj"):
        stored.verify()


def test_gemma_4s_experts_are_known_as_experts(tmp_path):
    """So the plan offers no 4 bits, which vLLM would refuse."""
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    folder = save_random_model(tmp_path, "gemma4_31b", **experts)
    shape = shape_of(load_model(folder, torch.float32))
    assert (shape.four_bit_values, shape.mlp_width) == (0, 2 * (64 + 128) + 192)
    with raising("four_bit_unsupported", naming="experts"):
        Model.load(ModelSpec(folder, lora=LoraOptions(), load_in_4bit=True), Ranks())


@pytest.mark.parametrize("family", ["gemma3_wrapped", "qwen3_5"])
def test_a_checkpoint_of_the_first_release_resumes_though_it_held_the_model_otherwise(model_folder, family, tmp_path):
    """It held Gemma 3 with its tower, and Qwen3.5 without its wrapper."""
    spec, config = ModelSpec(folder := model_folder(family)), config_of(model_name=folder, save_path=tmp_path, lr=1e-3)
    old = Learner.create(Model(spec, Ranks(), AutoModelForCausalLM.from_pretrained(folder).eval()), config)
    groups = step_groups(load(folder))[:1]
    learn(old, 1, groups)
    save_checkpoint(old, msgspec.structs.replace(Progress.at_start(config), step=1), tmp_path / "step_1")
    new = Learner.create(Model.load(spec, Ranks()), config)
    restore(new, read_checkpoint(tmp_path / "step_1", config))
    for learner in (old, new):
        learn(learner, 2, groups)
    torch.testing.assert_close(new.model.module(IDS).logits, old.model.module(IDS).logits, rtol=0, atol=1e-3)
