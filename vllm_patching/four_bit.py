"""A 4-bit base in a vLLM worker, through vllm-bnb-plugin: its tensors as the trainer names them, and four patches.

The patches make the plugin hold the bytes that the trainer would, and compute with them as the trainer does.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from grpo_trainer.base.model_files import weight_files
from grpo_trainer.model.quantisation import four_bit_kind
from vllm_patching.four_bit_checks import has_plugin


def served_four_bit_kind(model_config: Any) -> str | None:
    """nf4 or fp4, if vLLM holds this model in bitsandbytes' 4 bits."""
    if model_config.quantization != "bitsandbytes":
        return None
    stored = getattr(model_config.hf_config, "quantization_config", None)
    return four_bit_kind(stored or {}, load_in_4bit=not stored)


def is_packed(parameter: Tensor) -> bool:
    return parameter.dtype == torch.uint8 and hasattr(parameter, "bnb_quant_state")


def packed_parts(parameter: Any) -> Iterator[dict[str, Tensor]]:
    """The tensors of each layer in a fused one, which holds their bytes end to end, and their scales apart."""
    offsets = parameter.bnb_shard_offsets.tolist()
    for number, state in sorted(parameter.bnb_quant_state.items()):
        yield {"weight": parameter.data[offsets[number] : offsets[number + 1]], "scales": state.absmax}


def scales_of(model: nn.Module) -> list[Tensor]:
    """Those of all 4-bit layers. They are neither parameters nor buffers."""
    return [part["scales"] for each in model.parameters() if is_packed(each) for part in packed_parts(each)]


def patch_plugin() -> None:
    """Call before the model loads. Without the plugin, the launcher has refused any model that needs it."""
    if not has_plugin():
        return
    with suppress(ImportError):
        from vllm_bnb_plugin.bitsandbytes_loader import BitsAndBytesModelLoader as Loader
        from vllm_bnb_plugin.quantization import linear

        linear.calculate_quant_ratio = lambda dtype: 2  # A byte holds two values, where for float32 it counts four.
        linear.BitsAndBytesLinearMethod._apply_4bit_weight = _multiply
        find_files, load_weights = Loader._prepare_weights, Loader.load_weights

        def find_cached_files(loader: Any, model_name: str, revision: str | None) -> tuple[list[str], bool]:
            """The plugin lists the hub's files even for a cached model, and so could not start offline."""
            paths = [] if revision else [str(each) for each in weight_files(model_name)]
            return (paths, True) if paths else find_files(loader, model_name, revision)

        def load_with_plain_scales(*arguments: Any, **options: Any) -> None:
            """The plugin would quantise the scales too, and expand them at once, which only loses precision."""
            from bitsandbytes.functional import quantize_4bit

            def quantise(weight: Tensor, **settings: Any) -> Any:
                return quantize_4bit(weight, **settings | {"compress_statistics": False})

            with patch("bitsandbytes.functional.quantize_4bit", quantise):
                load_weights(*arguments, **options)

        Loader._prepare_weights, Loader.load_weights = find_cached_files, load_with_plain_scales


def _multiply(method: Any, layer: Any, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
    """In the model's dtype. The plugin always uses bfloat16, which blunts the probe, and which a T4 lacks."""
    weight, rows = layer.weight, inputs.reshape(-1, inputs.shape[-1])
    outputs = rows.new_empty(rows.shape[0], weight.logical_width)
    torch.ops.vllm.apply_bnb_4bit(rows, weight, weight.bnb_shard_offsets, outputs)
    return (outputs if bias is None else outputs + bias).view(*inputs.shape[:-1], -1)
