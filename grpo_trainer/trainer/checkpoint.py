"""Writes step_N/, which loads in plain transformers and in vLLM."""

import json
import shutil
from pathlib import Path

import msgspec
from transformers import AutoTokenizer, PreTrainedModel

from grpo_trainer.model_files import find_file
from grpo_trainer.wire.weights import WeightVersion

FORMAT_VERSION = 1


def save_checkpoint(model: PreTrainedModel, base: str, run_dir: Path, step: int, version: WeightVersion | None) -> Path:
    """The folder appears whole or not at all. `version` is None for weights between two published versions."""
    final, partial = run_dir / f"step_{step}", run_dir / f".step_{step}.partial"
    try:
        model.save_pretrained(partial, max_shard_size="2GB")  # From a GPU, one shard at a time is copied out.
        AutoTokenizer.from_pretrained(base, trust_remote_code=False).save_pretrained(partial)
        if generation_config := find_file(base, "generation_config.json"):  # It may name more end-of-text tokens.
            shutil.copyfile(generation_config, partial / "generation_config.json")
        about = {"format_version": FORMAT_VERSION, "base_model": base, "step": step, "weight_version": version}
        (partial / "grpo_trainer.json").write_text(json.dumps(msgspec.to_builtins(about), indent=2) + "\n")
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return final
