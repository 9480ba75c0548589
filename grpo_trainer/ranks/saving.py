"""Saves a model as plain files, however its ranks hold it."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from grpo_trainer.errors import UserError
from grpo_trainer.models.files import find_file, trusts_remote_code
from grpo_trainer.models.internals import in_stored_form
from grpo_trainer.models.loading import distinct_tensors
from grpo_trainer.ranks import team
from grpo_trainer.ranks.sharding import whole

log = logging.getLogger(__name__)

FILE_BYTES = 2 * 10**9


def save_model(model: PreTrainedModel, base: str, folder: Path) -> None:
    """With the tokenizer of `base`, so that the folder loads in plain transformers and vLLM, or else in peft."""
    if hasattr(model, "active_peft_config"):
        model.save_pretrained(folder, save_embedding_layers=False)
    elif team.current.size > 1:
        _save_from_shards(model, folder)
    else:
        model.save_pretrained(folder, max_shard_size=FILE_BYTES)  # From a GPU, one file at a time is copied out.
    AutoTokenizer.from_pretrained(base, trust_remote_code=trusts_remote_code()).save_pretrained(folder)
    _copy_generation_config(base, folder)


def _copy_generation_config(base: str, folder: Path) -> None:
    """It may name more end-of-text tokens. Not every model has one, so no checkpoint is lost for want of it."""
    try:
        if path := find_file(base, "generation_config.json"):
            shutil.copyfile(path, folder / path.name)
    except UserError:
        log.warning("the hub cannot be asked for the generation_config.json of %s, so none is copied", base)


def _save_from_shards(model: PreTrainedModel, folder: Path) -> None:
    """The leader holds one file at a time, which is no more than a rank's share of the model, or one tensor."""
    sizes = {name: each.numel() * each.element_size() for name, each in distinct_tensors(model).items()}
    most = min(FILE_BYTES, sum(sizes.values()) // team.current.size)
    files: list[list[str]] = []
    for name, size in sizes.items():
        if not files or size + sum(sizes[each] for each in files[-1]) > most:
            files.append([])
        files[-1].append(name)
    model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
    model.config.save_pretrained(folder)
    index: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        index |= dict.fromkeys(_write(model, team.everywhere(_gather, model, names), folder / file), file)
    about = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(about, indent=2))


def _gather(model: PreTrainedModel, names: list[str]) -> dict[str, Tensor]:
    tensors, gathered = distinct_tensors(model), {}
    for name in names:
        tensor = whole(tensors[name])
        if team.current.rank == 0:
            gathered[name] = tensor.cpu()
    return gathered


def _write(model: PreTrainedModel, tensors: dict[str, Tensor], path: Path) -> list[str]:
    stored = in_stored_form(model, tensors)
    # Experts that are split apart would share their memory, which safetensors refuses.
    own: dict[str, Any] = {
        name: each if each is tensors.get(name) else each.clone().contiguous() for name, each in stored.items()
    }
    save_file(own, path, {"format": "pt"})
    return list(own)
