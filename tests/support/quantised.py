"""Small checkpoints in FP8 and MXFP4, laid out as the published ones are."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import save_random_model

FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}


def declare(folder, settings):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    return str(folder)


def save_fp8(folder):
    """Every block's scale is a half, so the checkpoint is wrong without its scales."""
    save_random_model(folder, "qwen2")
    tensors = load_file(folder / "model.safetensors")
    for name in [each for each in tensors if each.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 2).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 0.5)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return declare(folder, FP8)


def save_mxfp4(folder):
    """Returns the folder, and the values that its experts stand for."""
    save_random_model(folder, "gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=32)
    tensors, expected = load_file(folder / "model.safetensors"), {}
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # E2M1, under a sign bit.
    for name in [each for each in tensors if each.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 6, dtype=torch.uint8)
        expected[name] = (torch.cat([magnitudes, -magnitudes])[codes.long()] / 2**6).flatten(2).transpose(1, 2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return declare(folder, {"quant_method": "mxfp4"}), expected
