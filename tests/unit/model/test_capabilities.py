"""Quantised checkpoints: the trainer takes only those that give true gradients, and a server takes any."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.quantizers import AutoHfQuantizer

from grpo_trainer.bridge.trainer.quantised import require_shareable
from grpo_trainer.config.roles import MergeConfig, ServeConfig
from grpo_trainer.config.training import LoraOptions
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.engines.embedded.server import load_engine
from grpo_trainer.model.base import load_base
from grpo_trainer.model.capabilities import require_trainable
from grpo_trainer.model.loading import linear_layers
from grpo_trainer.model.merge import merge
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.wire.generation import Sampling
from tests.support.errors import raising
from tests.support.models import gap, load
from tests.support.quantised import FP8, declare, save_fp8, save_mxfp4
from tests.support.ranks import fill_adapter

SAFE_ROUTE = "bfloat16 checkpoint.*--quantization fp8 on the server"


@pytest.fixture
def fp8(tmp_path):
    return save_fp8(tmp_path)


@pytest.mark.parametrize("method", ["fbgemm_fp8", "modelopt"])  # transformers does not know the last.
def test_a_quantiser_that_cannot_train_is_refused_from_the_config_alone(model_folder, tmp_path, method):
    (tmp_path / "config.json").write_text((Path(model_folder("qwen2")) / "config.json").read_text())
    with raising("model_quantised", naming=rf"is quantised \({method}\).*{SAFE_ROUTE}"):
        load_base(ModelSpec(declare(tmp_path, {"quant_method": method})), Ranks())


def test_full_training_of_fp8_is_refused_on_a_cpu_too_unless_transformers_has_a_backward_pass_for_it(fp8):
    if AutoHfQuantizer.from_config(FineGrainedFP8Config()).is_trainable:
        require_trainable(fp8)
    else:
        with raising("model_quantised", naming=r"is quantised \(fp8\).*lora_only"):
            load_base(ModelSpec(fp8), Ranks())


def test_an_fp8_base_is_dequantised_for_an_adapter_and_never_shared(fp8):
    spec, stored = ModelSpec(fp8, lora=LoraOptions()), load_file(Path(fp8, "model.safetensors"))
    base = load_base(spec, Ranks())
    for name, layer in linear_layers(base).items():
        assert type(layer) is torch.nn.Linear and torch.equal(layer.weight, stored[f"{name}.weight"].float() / 2)
    assert not hasattr(base.config, "quantization_config")
    with raising("model_quantised", naming="cannot be shared"):
        require_shareable(spec, workers=1)


def test_mxfp4_experts_are_dequantised_and_pass_the_gradient_to_an_adapter(tmp_path):
    folder, expected = save_mxfp4(tmp_path)
    with raising("model_quantised", naming=r"is quantised \(mxfp4\).*lora_only"):
        load_base(ModelSpec(folder), Ranks())

    model = Model.load(ModelSpec(folder, lora=LoraOptions()), Ranks())
    assert len(expected) == 4 and all(torch.equal(model.base_tensors[name], expected[name]) for name in expected)
    fill_adapter(model.module)
    model.module(torch.tensor([[1, 2, 3]])).logits.square().sum().backward()
    assert all(each.grad.any() for each in model.trained_parameters().values())


@pytest.mark.parametrize("save", [save_fp8, lambda folder: save_mxfp4(folder)[0]], ids=["fp8", "mxfp4"])
def test_an_adapter_and_a_dequantised_base_merge_into_a_plain_model(tmp_path, save):
    model = Model.load(ModelSpec(save(tmp_path / "base"), lora=LoraOptions()), Ranks())
    fill_adapter(model.module)
    model.save(tmp_path / "adapter")
    merge(MergeConfig(adapter=tmp_path / "adapter", output=tmp_path / "merged"))
    ids = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(load(tmp_path / "merged")(ids).logits, model.module(ids).logits, rtol=0, atol=1e-4)


def test_a_checkpoint_that_is_dequantised_on_every_device_trains(fp8):
    model = load_base(ModelSpec(declare(fp8, FP8 | {"dequantize": True})), Ranks())
    assert len(Model(ModelSpec(fp8), Ranks(), model).trained_parameters()) == len(list(model.parameters()))


@pytest.mark.anyio
async def test_an_fp8_checkpoint_is_served(fp8):
    engine = load_engine(ServeConfig.from_flags(model_name=fp8, dtype="float32"))
    [completion] = (await engine.generate([1, 2, 3], Sampling(max_tokens=4, ignore_eos=True))).completions
    chosen = [next(iter(each.values())) for each in completion.logprobs]
    assert gap(load(fp8), [1, 2, 3], completion.token_ids, chosen) < 1e-4


def test_a_4_bit_base_trains_an_adapter_and_nothing_else(model_folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(model_folder("qwen2"), quantization_config=quantised).save_pretrained(tmp_path)
    base = load_base(ModelSpec(str(tmp_path)), Ranks())
    with raising("model_quantised", naming=r"would never change.*lora_only"):
        Model(ModelSpec(str(tmp_path)), Ranks(), base).trained_parameters()
    adapted = Model(ModelSpec(str(tmp_path), lora=LoraOptions(lora_target_modules=("v_proj",))), Ranks(), base)
    model, trained = adapted.module, adapted.trained_parameters()
    fill_adapter(model)
    model(torch.tensor([[1, 2, 3]])).logits.square().sum().backward()
    assert len(trained) == 4 and all(each.grad.any() for each in trained.values())
