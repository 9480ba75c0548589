"""Makes the base model that a spec describes, and its image processor."""

from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from grpo_trainer.distributed.fsdp import shard
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import UserError
from grpo_trainer.model.capabilities import require_trainable
from grpo_trainer.model.four_bit_loading import four_bit_meta_model, load_dequantised, load_four_bit
from grpo_trainer.model.loading import load_model, meta_model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.model.storage import load_into

if TYPE_CHECKING:
    from grpo_trainer.model.processor import ImageProcessor


def processor_of(spec: ModelSpec) -> "ImageProcessor | None":
    """The image processor of a model that is shown images. transformers takes a second to import its processors."""
    if not spec.images:
        return None
    from grpo_trainer.model.processor import processor_for

    return processor_for(spec.name, spec.image_size, spec.trust_remote_code)


def meta_model_of(spec: ModelSpec) -> PreTrainedModel:
    """The base model, without its weights."""
    if spec.four_bit_kind:
        return four_bit_meta_model(spec)
    return meta_model(spec.name, getattr(torch, spec.dtype), spec.trust_remote_code, spec.images)


def load_base(spec: ModelSpec, ranks: Ranks) -> PreTrainedModel:
    """On every rank: the base model from its files. Of several ranks, each reads only its shards."""
    if spec.four_bit_kind:  # It is small and frozen, so each rank holds all of it.
        return load_four_bit(spec, ranks.device)
    if spec.dequantises and ranks.size == 1:
        return load_dequantised(spec, ranks.device)
    if not spec.dequantises:
        require_trainable(spec.name, spec.trust_remote_code)
    if ranks.size == 1:
        return load_model(
            spec.name, getattr(torch, spec.dtype), ranks.device, spec.trust_remote_code, images=spec.images
        )
    base = meta_model_of(spec)
    if getattr(base.config, "quantization_config", None):  # Its numbers mean nothing without their scales.
        raise UserError(
            f"'{spec.name}' is quantised, so it cannot be read in shards",
            "pass --trainer-procs 1",
            code="model_quantised",
        )
    shard(base, ranks, {})
    load_into(base, spec.name, spec.trust_remote_code)
    return base
