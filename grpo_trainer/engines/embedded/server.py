"""Loads the model and serves it."""

import asyncio
from typing import TYPE_CHECKING

import msgspec
import torch
from transformers import AutoTokenizer, PreTrainedModel

from grpo_trainer.base.devices import default_device, dtype_name
from grpo_trainer.base.model_files import base_of, canonical_name, tokenizer_of
from grpo_trainer.config.roles import ServeConfig
from grpo_trainer.engines.embedded.engine import EmbeddedEngine
from grpo_trainer.engines.http_app import serve_engine
from grpo_trainer.errors import Unsupported, UserError
from grpo_trainer.model.base import processor_of
from grpo_trainer.model.capabilities import capabilities_of
from grpo_trainer.model.four_bit_loading import load_four_bit
from grpo_trainer.model.internals import has_frozen_quantised_layers
from grpo_trainer.model.loading import load_model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.wire.weights import ModelInfo

if TYPE_CHECKING:
    from grpo_trainer.model.vision import Vision

FALLBACK_MODEL_LEN = 2048


def serve(config: ServeConfig) -> None:
    asyncio.run(serve_engine(load_engine(config), config))


def load_engine(config: ServeConfig) -> EmbeddedEngine:
    device = default_device()
    spec = ModelSpec(
        base_of(config.model_name),
        config.serving.dtype_on(device.type),
        trust_remote_code=config.trust_remote_code,
        load_in_4bit=config.load_in_4bit,
        images=bool(config.images),
        image_size=config.image_size,
    )
    if spec.four_bit_kind:
        model = load_four_bit(spec, device)
    else:
        model = load_model(spec.name, getattr(torch, spec.dtype), device, spec.trust_remote_code, images=spec.images)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            tokenizer_of(config.model_name), trust_remote_code=config.trust_remote_code
        )
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(
            f"Cannot load the tokenizer of '{config.model_name}' ({cause})",
            "give a whole model",
            code="model_unloadable",
        ) from error
    if not capabilities_of(model).plain_cache:
        raise Unsupported(
            f"The transformers engine serves attention-only models, unlike '{config.model_name}'",
            "use --engine vllm",
            code="model_unsupported",
        )

    text_config = model.config.get_text_config()
    own_length = getattr(text_config, "max_position_embeddings", None)
    if own_length and (config.serving.max_model_len or 0) > own_length:
        raise UserError(
            f"--max-model-len {config.serving.max_model_len} is over the model's own {own_length}",
            "lower it",
            code="context_too_long",
        )
    length = config.serving.max_model_len or own_length or FALLBACK_MODEL_LEN
    name = canonical_name(config.model_name)
    share = config.serving.gpu_memory_utilization if device.type == "cuda" else None
    # Where a device has no kernels for a method, transformers has dequantised the model.
    method = spec.stored_quantisation["quant_method"] if has_frozen_quantised_layers(model) else spec.four_bit_kind
    info = ModelInfo(
        "transformers", name, dtype_name(model.dtype), text_config.vocab_size, length, method, gpu_share=share
    )
    info = msgspec.structs.replace(info, images=spec.images, image_size=spec.image_size)
    return EmbeddedEngine(model.requires_grad_(False), tokenizer, info, _vision(model, spec))


def _vision(model: PreTrainedModel, spec: ModelSpec) -> "Vision | None":
    if not (processor := processor_of(spec)):
        return None
    from grpo_trainer.model.vision import Vision

    vision = Vision(model, processor)
    try:
        vision.require_agreement()
    except (AssertionError, AttributeError, TypeError, RuntimeError) as error:
        cause = f"The transformers engine cannot show images to '{spec.name}' ({' '.join(str(error).split())[:100]})"
        raise Unsupported(cause, "use --engine vllm", code="model_unsupported") from None
    return vision
