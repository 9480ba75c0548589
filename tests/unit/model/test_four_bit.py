"""A 4-bit base, against plain transformers, bitsandbytes and peft."""

import json
import shutil
from importlib import metadata
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import EvalConfig, MergeConfig, RunConfig, ServeConfig
from grpo_trainer.config.training import LoraOptions
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.launcher.main import main as launch
from grpo_trainer.loop import make_learner
from grpo_trainer.model import four_bit
from grpo_trainer.model.base import load_base
from grpo_trainer.model.four_bit import four_bit_layers
from grpo_trainer.model.loading import distinct_tensors, meta_model
from grpo_trainer.model.merge import merge
from grpo_trainer.model.model import Model
from grpo_trainer.model.plan.survey import shape_of
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.runs.checkpoints import Progress, read_checkpoint
from grpo_trainer.trainer.checkpoint import save_checkpoint
from grpo_trainer.trainer.learner import Learner
from tests.support.errors import raising
from tests.support.four_bit import SAVED, plain_four_bit, save_in_four_bits
from tests.support.learning import config_of, distance, gradient, our_pass, step_groups
from tests.support.models import load, save_random_model
from tests.support.ranks import fill_adapter
from tests.support.shapes import save_config_of
from tests.unit.trainer.test_gradients import naive_gradient
from vllm_patching.launch import server_flags

IDS = torch.arange(40)[None]
QLORA = {"weight_bridge_mode": "lora_only", "load_in_4bit": True}


def base_of(folder, dtype="float32", load_in_4bit=True):
    return load_base(ModelSpec(str(folder), dtype, load_in_4bit=load_in_4bit), Ranks())


@torch.no_grad()
def logit_gap(one, other):
    return float((one(IDS).logits - other(IDS).logits).abs().max())


@pytest.fixture(scope="module")
def saved(tmp_path_factory, model_folder):
    return save_in_four_bits(model_folder("qwen2"), tmp_path_factory.mktemp("nf4"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, model_folder):
    """As a run with --load-in-4bit saves it."""
    config = config_of(model_name=model_folder("qwen2"), **QLORA)
    model = Model.load(ModelSpec(config.model_name, lora=config.lora, load_in_4bit=True), Ranks())
    fill_adapter(model.module)
    folder = tmp_path_factory.mktemp("run") / "adapter_step_1"
    save_checkpoint(Learner.create(model, config), Progress.at_start(config), folder)
    return folder


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3"])
def test_the_flag_gives_the_bytes_and_scales_of_plain_bitsandbytes(model_folder, monkeypatch, family):
    monkeypatch.setattr(four_bit, "CPU_CHUNK_VALUES", 64 * 100)  # No layer is a whole number of such chunks.
    ours, plain = base_of(model_folder(family)), plain_four_bit(model_folder(family))
    theirs = {name: each.weight for name, each in plain.named_modules() if hasattr(each, "quant_state")}
    assert four_bit_layers(ours).keys() == theirs.keys() != set()
    for name, layer in four_bit_layers(ours).items():
        assert torch.equal(layer.weight, theirs[name].data) and torch.equal(layer.scales, theirs[name].absmax)
    assert logit_gap(ours, plain) < 1e-5 and logit_gap(ours, load(model_folder(family))) > 0.1
    assert ours.generation_config.eos_token_id == plain.generation_config.eos_token_id


def test_rows_that_are_no_whole_number_of_blocks_compute_as_their_bytes_say(tmp_path):
    layer = base_of(save_random_model(tmp_path, "llama", intermediate_size=100)).model.layers[0].mlp.down_proj
    inputs, plain = torch.eye(100), load(tmp_path).model.layers[0].mlp.down_proj
    assert distance(layer(inputs).detach(), plain(inputs).detach()) < 0.12  # NF4's own error is about 0.09.


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_checkpoint_computes_as_in_transformers_and_takes_what_the_plan_says(model_folder, tmp_path, form):
    folder = save_in_four_bits(model_folder("qwen2"), tmp_path, **SAVED[form])
    ours = base_of(folder, load_in_4bit=False)
    assert logit_gap(ours, plain_four_bit(folder)) < 1e-5
    held = sum(each.nbytes for each in distinct_tensors(ours).values())
    assert shape_of(meta_model(folder, torch.float32)).weight_bytes(4) == held


def test_the_dtype_changes_the_adapter_and_not_the_packed_bytes(model_folder):
    spec = ModelSpec(model_folder("qwen2"), "bfloat16", LoraOptions(), load_in_4bit=True)
    narrow, wide = Model.load(spec, Ranks()), distinct_tensors(base_of(spec.name))
    packed = [name for name in wide if name.endswith(("proj.weight", "proj.scales"))]
    assert len(packed) == 28 and all(torch.equal(narrow.base_tensors[name], wide[name]) for name in packed)
    assert {each.dtype for each in narrow.trained_parameters().values()} == {torch.bfloat16}


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_adapters_gradient_is_that_of_transformers_bitsandbytes_and_peft(checkpoint, model_folder, recomputes):
    ours = Model.load(ModelSpec(model_folder("qwen2"), lora=LoraOptions(), load_in_4bit=True), Ranks()).module
    fill_adapter(ours)
    groups = step_groups(ours)  # Without a gradient, as the probe runs before any step.
    our_pass(ours, groups, weight_bridge_mode="lora_only", gradient_checkpointing=recomputes)
    apart = distance(gradient(ours), naive_gradient(plain_four_bit(model_folder("qwen2"), checkpoint), groups))
    print(f"relative distance {apart:.1e}")
    assert apart < 1e-5


def test_a_merged_model_is_the_policy_that_was_trained(checkpoint, model_folder, saved, tmp_path):
    trained = plain_four_bit(model_folder("qwen2"), checkpoint)
    for name, flags in {"recorded": {}, "saved": {"model_name": saved}, "16": {"load_in_4bit": False}}.items():
        merge(MergeConfig(adapter=checkpoint, output=tmp_path / name, **flags))
        assert "quantization_config" not in (tmp_path / name / "config.json").read_text()
        assert logit_gap(load(tmp_path / name), load(checkpoint) if name == "16" else trained) < 1e-4
    assert logit_gap(load(checkpoint), trained) > 0.1


@pytest.mark.parametrize("config_type", [RunConfig, ServeConfig, EvalConfig])
def test_an_adapter_as_the_model_brings_the_flag_unless_it_is_undone(checkpoint, config_type):
    words = ["--model", str(checkpoint)]
    assert parse(config_type, "grpo", words).load_in_4bit
    assert not parse(config_type, "grpo", [*words, "--no-load-in-4bit"]).load_in_4bit


def test_an_adapter_from_a_loop_of_ones_own_says_that_its_base_had_4_bits(model_folder, tmp_path):
    for load_in_4bit in (True, False):  # The second is saved over the first.
        make_learner(model_folder("qwen2"), **QLORA | {"load_in_4bit": load_in_4bit})[0].save(tmp_path)
        assert parse(ServeConfig, "grpo", ["--model", str(tmp_path)]).load_in_4bit == load_in_4bit


def test_the_flag_makes_lora_only_the_default_bridge():
    assert parse(RunConfig, "grpo", ["--model=m", "--load-in-4bit"]).uses_lora
    assert not parse(RunConfig, "grpo", ["--model=m", "--load-in-4bit", "--no-load-in-4bit"]).uses_lora
    with raising("flags_conflict", naming="lora_only"):
        parse(RunConfig, "grpo", ["--model=m", "--weight-bridge-mode=none", "--load-in-4bit"])


def test_a_resume_must_keep_the_flag(checkpoint, model_folder):
    config = config_of(model_name=model_folder("qwen2"), **QLORA)
    assert read_checkpoint(checkpoint, config).folder == checkpoint
    with raising("cannot_resume", naming="with --load-in-4bit"):
        read_checkpoint(checkpoint, config.with_flags(load_in_4bit=False))


@pytest.mark.parametrize(
    ("flags", "naming"),
    [
        ({"weight_bridge_mode": "shared_vllm"}, "lora_only"),
        ({"single_copy": True, "tensor_parallel_size": 2}, "single"),
        ({"engine": "sglang"}, "SGLang"),
    ],
)
def test_flags_that_cannot_go_with_4_bits_are_refused(flags, naming):
    with raising("flags_conflict", naming=naming):
        RunConfig.from_flags(model_name="m", **QLORA | flags)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt2"])
def test_a_model_without_plain_linear_layers_is_refused_by_the_loader_and_the_plan(model_folder, family):
    with raising("four_bit_unsupported"):
        base_of(model_folder(family))
    with raising("four_bit_unsupported"):
        shape_of(meta_model(model_folder(family), torch.float32)).loaded(load_in_4bit=True)


def test_what_vllm_cannot_do_in_4_bits_is_refused_before_it_starts(model_folder, saved, tmp_path):
    def flags(model, **given):
        return server_flags(ServeConfig.from_flags(model_name=model, **given), on_cpu=True)

    assert "--quantization=bitsandbytes" in flags(saved)
    with raising("four_bit_unsupported", naming="--tensor-parallel-size 1"):
        flags(saved, tensor_parallel_size=2)
    with raising("four_bit_unsupported", naming="experts"):
        flags(model_folder("qwen3_moe"), load_in_4bit=True)
    with raising("four_bit_unsupported", naming="rows of 192 values"):
        flags(model_folder("qwen2"), load_in_4bit=True, tensor_parallel_size=2)
    assert flags(save_config_of("Qwen2.5-72B", tmp_path), load_in_4bit=True, tensor_parallel_size=2)
    for_fsdp = {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}
    with raising("four_bit_unsupported", naming="packed in bfloat16"):
        flags(save_config_of("Qwen2.5-3B", tmp_path, quantization_config=for_fsdp))


@pytest.mark.parametrize(
    ("name", "version", "command"),
    [("vllm-bnb-plugin", "0.0.4", "vllm-bnb-plugin==0.0.3"), ("bitsandbytes", "0.45.5", "'bitsandbytes>=0.50'")],
)
def test_another_release_of_a_library_is_refused_with_the_command(saved, monkeypatch, name, version, command):
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda each: version if each == name else installed(each))
    with raising("not_installed", naming=f"pip install {command}"):
        server_flags(ServeConfig.from_flags(model_name=saved), on_cpu=True)


@pytest.mark.parametrize("settings", [{"load_in_4bit": True}, {"quant_method": "fp8"}, {"quant_method": "mxfp4"}])
def test_full_training_of_a_quantised_checkpoint_is_refused_before_it_is_planned(tmp_path, settings):
    folder = save_config_of("Qwen2.5-0.5B", tmp_path, quantization_config=settings)
    with raising("model_quantised", naming="lora_only"):
        launch(RunConfig.from_flags(model_name=folder, plan=True, gpu_memory_gb=80))


def test_another_quantisation_cannot_be_loaded_in_4_bits(model_folder, tmp_path):
    config = json.loads(Path(model_folder("qwen2"), "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    with raising("model_quantised", naming="leave out --load-in-4bit"):
        base_of(tmp_path)


LAYER = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("key", "change", "code"),
    [
        (LAYER, lambda tensor: tensor[:-1], "model_unloadable"),
        (f"{LAYER}.absmax", lambda tensor: tensor[:-1], "model_unloadable"),
        (f"{LAYER}.absmax", None, "model_unloadable"),
        (f"{LAYER}.quant_state.bitsandbytes__nf4", None, "model_unloadable"),
        (f"{LAYER}.quant_state.bitsandbytes__nf4", lambda tensor: tensor[:-9], "model_unloadable"),
        (LAYER, None, "model_incomplete"),
        ("model.norm.weight", None, "model_incomplete"),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_the_tensors_name(saved, tmp_path, key, change, code):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    tensors = load_file(Path(saved, "model.safetensors"))
    old = tensors.pop(key)
    save_file(tensors | ({key: change(old)} if change else {}), tmp_path / "model.safetensors", {"format": "pt"})
    with raising(code, naming=key.partition(".weight")[0]):
        base_of(tmp_path)
