"""Reads a model's shape from its config.json, and the memory of the GPUs. `facts.survey` runs it as a program."""

import sys
from collections import Counter
from typing import Any

import msgspec
import torch
from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from grpo_trainer.errors import UserError, encode_error
from grpo_trainer.model.capabilities import capabilities_of, experts_per_token
from grpo_trainer.model.loading import layer_number, linear_layers, meta_model
from grpo_trainer.model.plan.facts import Gpu, Linear, ModelShape, Survey, Tower
from grpo_trainer.model.plan.needs import CONTEXT_BYTES
from grpo_trainer.model.quantisation import DEQUANTISED_METHODS, four_bit_kind
from grpo_trainer.model.wrappers import language_modules, tower_parameters


def shape_of(model: PreTrainedModel) -> ModelShape:
    """Measure a base model, which may be weightless."""
    text = model.config.get_text_config()
    config = text.per_layer_config[-1] if getattr(text, "is_heterogeneous", False) else text
    by_layer: Counter[int | None] = Counter()
    in_tower, language = tower_parameters(model), language_modules(model)
    for name, parameter in model.named_parameters():
        by_layer[None if name in in_tower else layer_number(name)] += parameter.numel()
    linears = [
        Linear(name, layer_number(name), *each.weight.shape[:: -1 if isinstance(each, nn.Linear) else 1])
        for name, each in linear_layers(model).items()
    ]
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or hidden // heads
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer) and each in language]
    able = capabilities_of(model)
    stored = getattr(model.config, "quantization_config", None) or {}
    other_bits = None if four_bit_kind(stored) else _quantised_bits(stored)
    return ModelShape(
        parameters=sum(by_layer.values()),
        layer_parameters=[by_layer[number] for number in range(text.num_hidden_layers)],
        largest_tensor=max(each.numel() for each in model.parameters()),
        linears=linears,
        hidden=hidden,
        vocab=text.vocab_size,
        tied_head=model.get_output_embeddings().weight is model.get_input_embeddings().weight,
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        mlp_width=_experts_width(config)
        if able.has_experts
        else max((each.inputs for each in linears), default=hidden),
        norm_width=_norm_width(layers[-1], heads * head_size, key_heads * head_size) if layers else 2 * hidden,
        eager_attention=able.eager_attention,
        packs=able.batches,
        recomputes=able.recomputes,
        rearranged_by_vllm=able.has_experts or able.latent_attention or able.keys_are_values,
        quantised_bits=other_bits,
        four_bit_values=0 if able.has_experts or other_bits else _four_bit_values(model, stored),
        in_four_bits=bool(four_bit_kind(stored)),
        dequantised_by_trainer=stored.get("quant_method") in DEQUANTISED_METHODS,
        tower=_tower(model.config, sum(each.numel() for each in in_tower.values())) if in_tower else None,
    )


def _tower(whole: Any, parameters: int) -> Tower:
    config = whole.vision_config
    merged = getattr(whole, "scale_factor", None) or getattr(config, "spatial_merge_size", None)
    patches = (merged or getattr(config, "pooling_kernel_size", 4)) ** 2
    mlp = getattr(config, "intermediate_size", 4 * config.hidden_size)
    layers = getattr(config, "num_hidden_layers", None) or config.depth
    return Tower(parameters, layers, patches * (8 * config.hidden_size + 2 * mlp))


def _experts_width(config: Any) -> int:
    """Each expert that a token visits also gets a copy of its hidden state."""
    expert = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    shared = getattr(config, "shared_expert_intermediate_size", 0) + getattr(config, "n_shared_experts", 0) * expert
    if getattr(config, "enable_moe_block", False):  # Gemma 4 keeps its dense MLP beside the experts.
        shared += config.intermediate_size
    return experts_per_token(config) * (expert + config.hidden_size) + shared


def _norm_width(layer: nn.Module, queries: int, keys: int) -> int:
    """A norm of queries or keys has the weights of one head, and is applied to all of them."""
    norms = {name: each for name, each in layer.named_parameters() if name.endswith("weight") and each.ndim == 1}
    return sum(queries if "q_norm" in name else keys if "k_norm" in name else len(norms[name]) for name in norms)


def _quantised_bits(settings: dict[str, Any]) -> int | None:
    if not settings:
        return None
    return settings.get("bits") or (4 if "4" in str(settings.get("quant_method")) else 8)


def _four_bit_values(model: PreTrainedModel, settings: dict[str, Any]) -> int:
    """A checkpoint lists the layers that it has left in 16 bits, each by some of the parts of its name."""
    left = settings.get("llm_int8_skip_modules") or ()
    return sum(
        layer.weight.numel()
        for name, layer in linear_layers(model).items()
        if isinstance(layer, nn.Linear) and not any(f".{each}." in f".{name}." for each in left)
    )


def _gpu(index: int) -> Gpu:
    free, total = torch.cuda.mem_get_info(index)
    # This process's own context will go with it. The allowance is generous, so only half of it is counted back.
    return Gpu(total, min(free + CONTEXT_BYTES // 2, total), torch.cuda.get_device_capability(index) >= (8, 0))


def main(model_name: str, trust_remote_code: str, gpu_count: str, images: str) -> None:
    try:
        shape = shape_of(meta_model(model_name, torch.bfloat16, trust_remote_code == "True", images == "True"))
    except UserError as error:
        print(encode_error(error))
        sys.exit(error.EXIT_CODE)
    gpus = [_gpu(index) for index in range(min(int(gpu_count), torch.cuda.device_count()))]
    print(msgspec.json.encode(Survey(shape, gpus)).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
