"""Adds an adapter into its base's weights, with the embeddings of the tokens that it has added."""

import logging
from itertools import chain

import peft
import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.errors import UserError
from grpo_trainer.model.four_bit_loading import load_dequantised
from grpo_trainer.model.loading import load_config, load_model, meta_model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.model.start import base_differs, changed_in_towers, load_adapter
from grpo_trainer.model.wrappers import is_wrapped

log = logging.getLogger(__name__)


def base_for(folder: str, spec: ModelSpec) -> PreTrainedModel:
    """The plain model to add this adapter into, on the CPU. A wrapper keeps its towers if the adapter changes one."""
    dtype, trusted = getattr(torch, spec.dtype), spec.trust_remote_code
    wrapped = is_wrapped(load_config(spec.name, trusted))
    if not (wrapped and (changed := changed_in_towers(folder, meta_model(spec.name, dtype, trusted)))):
        return load_dequantised(spec, torch.device("cpu"))
    if spec.stored_quantisation or spec.load_in_4bit:
        raise UserError(
            f"{folder} changes a tower, by {changed[0]}, and a quantised base is loaded without its towers",
            "give its 16-bit checkpoint as --model, with --no-load-in-4bit",
            code="adapter_unmergeable",
        )
    return load_model(spec.name, dtype, "cpu", trusted, towers=True)


@torch.no_grad()
def folded(folder: str, base: PreTrainedModel) -> PreTrainedModel:
    """The plain model that computes what the base does under this adapter. It is made in place."""
    settings, tensors = load_adapter(folder, base, kept=dict(base.named_modules()))
    if settings.is_prompt_learning or settings.is_adaption_prompt:
        raise _unmergeable(folder, "it adds tokens of its own to each prompt")
    old_size = base.get_input_embeddings().weight.shape[0]
    if (size := _vocabulary_size(base, settings, tensors)) != old_size:
        log.info("the adapter has a vocabulary of %d, so the base's %d is resized", size, old_size)
        base.resize_token_embeddings(size, mean_resizing=False)
    means = [table[:old_size].mean(0) for table in _tables(base).values()]
    for table, mean in zip(_tables(base).values(), means, strict=True):
        table[old_size:] = mean
    stored_twice = tuple(f"base_model.model.{name}." for name in _tables(base))  # Under names that peft never reads.
    try:
        adapted = peft.get_peft_model(base, settings)
        loaded = peft.set_peft_model_state_dict(adapted, tensors)
    except (ValueError, RuntimeError, KeyError) as error:
        raise base_differs(folder, base, error) from None
    # peft passes over tensors that fit no layer, and leaves layers without tensors as they were.
    extra = [key for key in loaded.unexpected_keys if not key.startswith(stored_twice)]
    if unmatched := extra + [key for key in loaded.missing_keys if _is_adapters(key)]:
        raise base_differs(folder, base, f"they do not both have {unmatched[0]}")
    try:
        model = adapted.merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError) as error:
        raise _unmergeable(folder, str(error).partition("\n")[0]) from None

    for (name, table), mean in zip(_tables(model).items(), means, strict=True):
        if (table[old_size:] == mean).all(1).any():
            log.warning("%s holds no rows of %s for some of its new tokens, which get the others' mean", folder, name)
    embedding, head = _tables(model).values()
    if embedding.data_ptr() != head.data_ptr():  # An adapter that replaces either one unties them.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _tables(model: PreTrainedModel) -> dict[str, Tensor]:
    """The embedding and the output head, by their layers' names."""
    names = {module: name for name, module in model.named_modules()}
    return {names[each]: each.weight for each in (model.get_input_embeddings(), model.get_output_embeddings())}


def _vocabulary_size(base: PreTrainedModel, settings: peft.PeftConfig, tensors: dict[str, Tensor]) -> int:
    """How many tokens the base had when the adapter was trained. peft records it only in its tensors' shapes."""
    tables = _tables(base)
    for name in tables:
        for part in ("weight", "base_layer.weight", "token_adapter.base_layer.weight", "lora_B.weight"):
            if (stored := tensors.get(f"base_model.model.{name}.{part}")) is not None:
                return len(stored)
    rows = getattr(settings, "trainable_token_indices", None) or []
    rows = list(chain(*rows.values())) if isinstance(rows, dict) else rows
    return max(*map(len, tables.values()), max(rows, default=0) + 1)


def _is_adapters(key: str) -> bool:
    """A head that is tied to trainable tokens has their tensor under a second name, which is not stored."""
    return "default" in key.split(".") and ".token_adapter." not in key


def _unmergeable(folder: str, reason: str) -> UserError:
    cause = f"{folder} cannot be added into a model's weights ({reason})"
    return UserError(cause, "give a LoRA adapter", code="adapter_unmergeable")
