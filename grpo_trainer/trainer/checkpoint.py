"""Writes step_N/, which loads in plain transformers and in vLLM, or adapter_step_N/, which loads in peft."""

import json
import shutil
from pathlib import Path

import msgspec
from transformers import PreTrainedModel

from grpo_trainer.models import save_model
from grpo_trainer.wire.weights import WeightVersion

FORMAT_VERSION = 1


def save_checkpoint(model: PreTrainedModel, base: str, final: Path, step: int, version: WeightVersion | None) -> Path:
    """The folder appears whole or not at all. `version` is None for weights between two published versions."""
    partial = final.with_name(f".{final.name}.partial")
    try:
        save_model(model, base, partial)
        about = {"format_version": FORMAT_VERSION, "base_model": base, "step": step, "weight_version": version}
        (partial / "grpo_trainer.json").write_text(json.dumps(msgspec.to_builtins(about), indent=2) + "\n")
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return final
