"""A server whose --model is an adapter: the engine loads the base, and takes the adapter as it would a trainer's."""

import logging

import torch
from safetensors.torch import save

from grpo_trainer.base.adapter_files import merge_first
from grpo_trainer.base.model_files import is_adapter
from grpo_trainer.bridge.common.checksums import checksums
from grpo_trainer.bridge.server.engine import UpdatableEngine
from grpo_trainer.config.training import LoraOptions
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import UserError
from grpo_trainer.model.loading import meta_model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.wire.transfers import FilePart, StageAdapter

log = logging.getLogger(__name__)


async def load_start(engine: UpdatableEngine, model: str, trust_remote_code: bool) -> None:
    """If the model is an adapter, load it and prove it. Call it before the server listens."""
    if not is_adapter(model):
        return
    from grpo_trainer.model.lora import served_settings, served_tensors  # peft takes a second to import.
    from grpo_trainer.model.start import adapted

    info = engine.info
    spec = ModelSpec(model, info.dtype, LoraOptions(), info.unadaptable, trust_remote_code).with_start()
    module = adapted(spec, meta_model(spec.name, getattr(torch, spec.dtype), trust_remote_code), Ranks()).module
    tensors = served_tensors(module)
    engine.adapters.receive(FilePart("", 0, save(tensors)))
    try:
        await engine.adapters.stage(StageAdapter("", checksums(tensors), served_settings(module, tensors)))
    except UserError as error:
        raise merge_first(model, error.cause) from None
    engine.adapters.keep_as_start()
    log.info("serving the adapter %s on %s, with %d tensors proved", model, spec.name, len(tensors))
