"""4-bit models as plain transformers, bitsandbytes and peft make them: the independent reference."""

import torch
from bitsandbytes.nn import Linear4bit
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

DOUBLE = {"bnb_4bit_use_double_quant": True}
SAVED = {
    "nf4": {},
    "double-quantised-with-a-layer-left-out": DOUBLE | {"llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]},
    "fp4": {"bnb_4bit_quant_type": "fp4"},
}
"""Ways in which published checkpoints are saved."""


def plain_four_bit(folder, adapter=None, **settings):
    """It computes in float32. A folder that is saved in 4 bits keeps its own settings."""
    config = BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | settings)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            layer.support_avx512bf16_for_cpu = False  # That kernel rounds to bfloat16, and has no backward pass.
    return (PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()


def save_in_four_bits(source, folder, **settings):
    plain_four_bit(source, **settings).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def is_in_shared_file(tensor):
    """True if its memory is a mapping of the file that a server has exported."""
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:grpo-weights-" in line]
    return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in spans)
