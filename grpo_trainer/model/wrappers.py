"""Checkpoints with a multimodal wrapper.

The model keeps the wrapper's class, so its tensors and adapters have the published names. The towers that a run does
not use are left out, and stay in the files, from where `storage.save_model` copies them.
"""

from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from grpo_trainer.base.model_files import PROCESSOR_TEMPLATE_FILE

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    PROCESSOR_TEMPLATE_FILE,
)


def is_wrapped(config: PreTrainedConfig) -> bool:
    """True if the model is a causal language model with towers for images or sound beside it."""
    has_parts = config.get_text_config() is not config and not config.is_encoder_decoder
    return has_parts and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: PreTrainedConfig) -> Any:
    """For some wrappers, AutoModelForCausalLM would build the language model alone, under other names."""
    return transformers.AutoModelForImageTextToText if is_wrapped(config) else transformers.AutoModelForCausalLM


def without_towers(model: PreTrainedModel, keeps_vision: bool = False) -> PreTrainedModel:
    """Remove from a wrapper all but the language model, the output head and, if asked, what serves for images."""
    if not is_wrapped(model.config):
        return model
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    for parent in [each for each in model.modules() if each is not decoder and decoder in each.modules()]:
        towers = [name for name, child in parent.named_children() if not {decoder, head} & set(child.modules())]
        for name in (*towers, *dict(parent.named_parameters(recurse=False))):
            if not keeps_vision or "audio" in name:
                setattr(parent, name, None)
    return model


def language_modules(model: PreTrainedModel) -> set[nn.Module]:
    """All of a model's modules that belong to no tower."""
    roots = (model.get_decoder(), model.get_output_embeddings()) if is_wrapped(model.config) else (model,)
    return {each for root in roots for each in root.modules()}


def tower_parameters(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Those of the vision tower and its projector, by name. There are none if the model has been loaded for text."""
    language = {id(each) for module in language_modules(model) for each in module.parameters(recurse=False)}
    return {name: each for name, each in model.named_parameters() if id(each) not in language}


def present_name(model: PreTrainedModel, name: str) -> str | None:
    """The name of a parameter that release 0.1.0 has stored, or None for a tower's.

    That release held some wrappers with their towers, and of others only the language model.
    """
    if not is_wrapped(model.config):
        return name
    module = model
    for depth, step in enumerate(steps := name.split(".")):
        if not hasattr(module, step):
            return ".".join([*steps[:depth], "language_model", *steps[depth:]])
        if (module := getattr(module, step)) is None:
            return None
    return name
