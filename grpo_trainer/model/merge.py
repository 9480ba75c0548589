"""grpo-merge: an adapter and its base become one plain model."""

import json
import logging
import shutil

from grpo_trainer.base.imports import heavy_imports
from grpo_trainer.base.model_files import refuse_run_directory, require_model
from grpo_trainer.config.roles import MergeConfig
from grpo_trainer.errors import UserError
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.runs.prompting import read_prompting, save_prompting

log = logging.getLogger(__name__)


def main(config: MergeConfig) -> None:
    merge(config)
    log.info("merged %s into its base; the model is in %s", config.adapter, config.output)


def merge(config: MergeConfig) -> None:
    """Write the base with the adapter added into its weights."""
    named = _base_of(config)
    base = config.model_name or named
    require_model(base)
    if config.output.exists() and (config.output.is_file() or any(config.output.iterdir())):
        raise UserError(f"{config.output} exists already", "choose another --output", code="would_overwrite")

    with heavy_imports():
        import peft
        import torch
        from safetensors import SafetensorError

        from grpo_trainer.distributed.ranks import Ranks
        from grpo_trainer.model.loading import load_model
        from grpo_trainer.model.storage import save_model

    try:
        adapted = peft.PeftModel.from_pretrained(
            load_model(base, torch.float32, "cpu", config.trust_remote_code), config.adapter, torch_device="cpu"
        )
        stored = peft.load_peft_weights(str(config.adapter), device="cpu")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"Cannot put {config.adapter} on '{base}' ({cause})",
            "give its own base as --model",
            code="adapter_base_differs",
        ) from None
    # peft passes over tensors that fit no layer, and leaves layers without tensors as they were.
    if unmatched := sorted(set(stored) ^ set(peft.get_peft_model_state_dict(adapted, save_embedding_layers=False))):
        raise UserError(
            f"The adapter and '{base}' do not both have {unmatched[0]}",
            "give its own base as --model",
            code="adapter_base_differs",
        )

    partial = config.output.resolve().with_name(f".{config.output.resolve().name}.partial")
    try:
        merged = adapted.merge_and_unload(safe_merge=True).to(getattr(torch, config.dtype))
        save_model(merged, ModelSpec(base, config.dtype, trust_remote_code=config.trust_remote_code), Ranks(), partial)
        save_prompting(read_prompting(config.adapter), partial)
        partial.rename(config.output.resolve())
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write {config.output} ({error})", "choose another --output", code="write_failed"
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _base_of(config: MergeConfig) -> str:
    try:
        return str(json.loads((config.adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"])
    except (OSError, ValueError, KeyError, TypeError):
        refuse_run_directory(config.adapter)
        raise UserError(
            f"{config.adapter} has no adapter_config.json that names a base",
            "give --adapter an adapter_step_N folder",
            code="not_an_adapter",
        ) from None
