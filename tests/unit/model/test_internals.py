"""What models/internals.py assumes of the installed transformers, and that no other source file assumes as much."""

import ast
import inspect
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForCausalLM, DynamicCache

from grpo_trainer.doctor.tiny import byte_tokenizer
from grpo_trainer.engines.embedded.cache import Window
from grpo_trainer.model import internals
from grpo_trainer.model.capabilities import capabilities_of
from grpo_trainer.model.loading import distinct_tensors
from grpo_trainer.model.logprobs import Scorer
from tests.support.models import random_model
from tests.support.roles import ROOT

INTERNALS = ROOT / "grpo_trainer/model/internals.py"
IDS = torch.tensor([[1, 2, 3, 4]])


def meta_model(model_type):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, vocab_size=300))


def test_packing_and_chunked_logits_are_on():
    scorer = Scorer(random_model("qwen2"))
    assert scorer.packs and scorer.chunks


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_the_attention_kernel_is_the_one_that_was_loaded(kernel):
    assert internals.attention_kernel(random_model("qwen2", attn_implementation=kernel)) == kernel


def test_a_kernel_that_is_set_makes_the_mask_and_attends_in_every_layer():
    model, masks = random_model("qwen2"), []

    def attend(module, query, key, value, attention_mask, **options):
        masks.append(attention_mask)
        return AttentionInterface()["sdpa"](module, query, key, value, None, **options)

    def mask(mask_function, device, **_):
        tokens, zero = torch.arange(2, device=device), torch.tensor(0)
        return mask_function(zero, zero, tokens[:, None], tokens[None])

    AttentionInterface.register("contract", attend)
    AttentionMaskInterface.register("contract", mask)
    expected = model(IDS).logits
    internals.set_attention_kernel(model, "contract")
    torch.testing.assert_close(model(IDS).logits, expected)
    assert [each.tolist() for each in masks] == [[[True, False], [True, True]]] * 2


def test_a_layers_eager_attention_applies_the_cap_on_scores():
    layer = random_model("gemma2").model.layers[0].self_attn
    query, (key, value) = torch.randn(1, 4, 3, 32), torch.randn(2, 1, 2, 3, 32)
    output, _ = internals.eager_attention(layer)(layer, query, key, value, None, scaling=1.0, softcap=1e-9)
    uniform = value.mean(2, keepdim=True).repeat_interleave(2, 1).expand(1, 4, 3, 32)
    torch.testing.assert_close(output, uniform.transpose(1, 2))


@pytest.mark.parametrize("model_type", ["mamba", "rwkv", "xlstm", "recurrent_gemma", "jamba", "qwen3_next"])
def test_a_model_with_a_recurrent_state_is_known_for_one(model_type):
    assert not capabilities_of(meta_model(model_type)).plain_cache


def test_models_are_marked_for_whether_a_graph_can_hold_them():
    assert internals.has_static_control_flow(random_model("llama"))
    assert not internals.has_static_control_flow(meta_model("rwkv"))


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "bloom"])
def test_the_cache_keyword_fills_the_cache_and_is_not_deprecated(family):
    model, cache = random_model(family), DynamicCache()
    with warnings.catch_warnings(action="error", category=FutureWarning):
        model(IDS, use_cache=True, **{internals.cache_keyword(type(model)): cache})
    assert cache.get_seq_length() == 4


@pytest.mark.parametrize("method", ["get_seq_length", "get_query_offset", "get_mask_sizes"])
def test_the_embedded_engines_cache_overrides_methods_that_exist(method):
    ours, theirs = (list(inspect.signature(getattr(each, method)).parameters) for each in (Window, transformers.Cache))
    assert ours == theirs


def test_the_stored_form_is_what_save_pretrained_writes(tmp_path):
    model = random_model("qwen3_moe")  # Its experts are merged in memory, and apart in its files.
    model.save_pretrained(tmp_path)
    live = distinct_tensors(model)
    stored = internals.in_stored_form(model, dict(live))
    assert stored.keys() != live.keys()
    torch.testing.assert_close(stored, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)
    assert stored["model.norm.weight"] is live["model.norm.weight"]


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({"quant_method": "eetq"}, True),
        ({"quant_method": "fbgemm_fp8"}, False),
        ({"quant_method": "mxfp4"}, False),
        ({"quant_method": "mxfp4", "dequantize": True}, True),
    ],
)
def test_a_quantiser_says_from_its_config_alone_whether_it_passes_gradients(settings, passes):
    assert internals.passes_gradients(settings) == passes


def test_a_model_that_is_loaded_quantised_keeps_its_quantiser(model_folder):
    pytest.importorskip("bitsandbytes")
    plain, quantised = (
        AutoModelForCausalLM.from_pretrained(model_folder("qwen2"), quantization_config=each)
        for each in (None, transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    )
    assert internals.has_frozen_quantised_layers(quantised) and not internals.has_frozen_quantised_layers(plain)


def attributes_in(tree):
    """Those that are read or set on anything but `self`, by a dot or by name."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name("self")):
                pass
            case ast.Attribute(attr=name):
                yield name
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                yield name


def imports_in(tree):
    """The last part of each name that is imported from within transformers."""
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module=str(module)) if module.partition(".")[0] == "transformers":
                yield from (each.name for each in node.names)
            case ast.Import(names=names):
                yield from (each.name for each in names if each.name.startswith("transformers."))


def test_only_one_source_file_uses_private_names_of_transformers():
    model = random_model("qwen2")
    objects = model, model.config, model.generation_config, byte_tokenizer(), DynamicCache()
    known = {name for each in objects for name in dir(each)} | set(attributes_in(ast.parse(INTERNALS.read_text())))
    private = {name for name in known - set(dir(torch.nn.Module())) if name.startswith("_") and "__" not in name}
    private |= {"eager_attention_forward", "hf_quantizer"}
    exported = set(transformers.__all__)
    used = {}
    for folder in ("grpo_trainer", "vllm_patching", "environments", "benchmarks"):
        for path in (ROOT / folder).rglob("*.py"):
            tree = ast.parse(path.read_text())
            used[path] = (set(attributes_in(tree)) & private) | (set(imports_in(tree)) - exported)
    assert {"_attn_implementation", "revert_weight_conversion"} <= used.pop(INTERNALS)
    assert {path: names for path, names in used.items() if names} == {}
