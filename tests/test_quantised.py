"""Quantised checkpoints: the trainer takes only those that give true gradients, and a server takes any."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.quantizers import AutoHfQuantizer

from grpo_trainer.config.roles import ServeConfig, TrainConfig
from grpo_trainer.errors import UserError
from grpo_trainer.models.trained import require_trainable, trained_parameters
from grpo_trainer.ranks.stored import own_model
from grpo_trainer.serving.embedded.server import load_engine
from grpo_trainer.wire.generation import Sampling
from tests.support.models import gap, load, save_random_model

FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
SAFE_ROUTE = "bfloat16 checkpoint.*--quantization fp8 on the server"


def declare(folder, settings):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    return str(folder)


@pytest.fixture
def fp8(tmp_path):
    """Every block's scale is a half, so the checkpoint is wrong without its scales."""
    save_random_model(tmp_path, "qwen2")
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [each for each in tensors if each.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 2).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 0.5)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return declare(tmp_path, FP8)


@pytest.mark.parametrize("method", ["fbgemm_fp8", "mxfp4", "modelopt"])  # transformers does not know the last.
def test_a_quantiser_that_cannot_train_is_refused_from_the_config_alone(model_folder, tmp_path, method):
    (tmp_path / "config.json").write_text((Path(model_folder("qwen2")) / "config.json").read_text())
    with pytest.raises(UserError, match=rf"is quantised \({method}\).*{SAFE_ROUTE}"):
        own_model(declare(tmp_path, {"quant_method": method}), "float32")


def test_fp8_is_refused_on_a_cpu_too_unless_transformers_has_a_backward_pass_for_it(fp8):
    if AutoHfQuantizer.from_config(FineGrainedFP8Config()).is_trainable:
        require_trainable(fp8)
    else:
        with pytest.raises(UserError, match=rf"is quantised \(fp8\).*{SAFE_ROUTE}"):
            own_model(fp8, "float32")


def test_a_checkpoint_that_is_dequantised_on_every_device_trains(fp8):
    model = own_model(declare(fp8, FP8 | {"dequantize": True}), "float32")
    assert len(trained_parameters(model, TrainConfig(model_name=fp8))) == len(list(model.parameters()))


@pytest.mark.anyio
async def test_an_fp8_checkpoint_is_served(fp8):
    engine = load_engine(ServeConfig(model_name=fp8, dtype="float32"))
    [completion] = (await engine.generate([1, 2, 3], Sampling(max_tokens=4, ignore_eos=True))).completions
    chosen = [next(iter(each.values())) for each in completion.logprobs]
    assert gap(load(fp8), [1, 2, 3], completion.token_ids, chosen) < 1e-4


def test_a_4_bit_base_trains_an_adapter_and_nothing_else(model_folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(model_folder("qwen2"), quantization_config=quantised).save_pretrained(tmp_path)
    base = own_model(str(tmp_path), "float32")
    with pytest.raises(UserError, match=r"would never change.*lora_only"):
        trained_parameters(base, TrainConfig(model_name=str(tmp_path)))
    model = get_peft_model(base, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    trained = trained_parameters(model, TrainConfig(model_name=str(tmp_path), weight_bridge_mode="lora_only"))
    model(torch.tensor([[1, 2, 3]])).logits.square().sum().backward()
    assert len(trained) == 4 and all(each.grad.any() for each in trained.values())
