"""Writes and reads a checkpoint: a plain model or adapter, with what a resume needs in a folder beside it."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from grpo_trainer.errors import UserError
from grpo_trainer.models import load_model, save_model
from grpo_trainer.monitoring.checkpoints import ABOUT_FILE, Checkpoint, Progress
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.optimizer import Optimizer

STATE_FOLDER = "training_state"
"""Apart, since vLLM would take any safetensors file beside the model for weights."""
SHARD_BYTES = 2 * 10**9


def save_checkpoint(learner: Learner, progress: Progress, final: Path) -> None:
    """The folder appears whole or not at all."""
    partial = final.with_name(f".{final.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        save_model(learner.model, progress.base_model, partial)
        _save_optimizer(learner.optimizer, partial / STATE_FOLDER)
        files = {str(each.relative_to(partial)): each.stat().st_size for each in partial.rglob("*.safetensors")}
        about = msgspec.structs.replace(progress, loss_scale=learner.loss_scale, file_sizes=files)
        (partial / ABOUT_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(about)) + b"\n")
        for path in (*partial.rglob("*"), partial):
            _flush(path)
        partial.rename(final)
        _flush(final.parent)
    except Exception as error:  # The libraries that write report a full disk each in its own way.
        raise UserError(
            f"Cannot write {final} ({error}); the earlier checkpoints are whole, so make room and pass --resume."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@torch.no_grad()
def restore(learner: Learner, checkpoint: Checkpoint) -> None:
    model, folder = learner.model, checkpoint.folder
    try:
        if hasattr(model, "active_peft_config"):
            from peft import set_peft_model_state_dict

            set_peft_model_state_dict(model, load_file(folder / "adapter_model.safetensors"))
        else:
            model.load_state_dict(load_model(str(folder), model.dtype).state_dict())
        for path in sorted((folder / STATE_FOLDER).glob("optimizer-*.safetensors")):
            _load_shard(learner.optimizer, path)
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"Cannot resume from {folder} ({cause}); give --resume another checkpoint.") from error
    if model.dtype == torch.float16 and checkpoint.progress.loss_scale > 1:
        learner.loss_scale = checkpoint.progress.loss_scale


def _save_optimizer(optimizer: Optimizer, folder: Path) -> None:
    shards: list[dict[str, dict[str, Any]]] = [{}]
    size_bytes = 0
    for name, state in optimizer.state():
        if size_bytes > SHARD_BYTES:
            shards.append({})
            size_bytes = 0
        shards[-1][name] = state
        size_bytes += sum(each.nbytes for each in state.values() if isinstance(each, Tensor))
    folder.mkdir()
    for number, shard in enumerate(shards):
        numbers = {name: {k: v for k, v in state.items() if not isinstance(v, Tensor)} for name, state in shard.items()}
        tensors = {
            f"{name}/{key}": _own_copy(value)
            for name, state in shard.items()
            for key, value in state.items()
            if isinstance(value, Tensor)
        }
        save_file(tensors, folder / f"optimizer-{number:05}.safetensors", {"numbers": json.dumps(numbers)})


def _own_copy(tensor: Tensor) -> Tensor:
    """safetensors refuses tensors that share memory, as the small tables of an 8-bit optimizer do."""
    return tensor.detach().to("cpu", copy=tensor.numel() <= 256).contiguous()


def _load_shard(optimizer: Optimizer, path: Path) -> None:
    with safe_open(path, "pt") as file:
        states: dict[str, dict[str, Any]] = json.loads(file.metadata()["numbers"])
        for stored in file.keys():  # noqa: SIM118 - it is no dict.
            name, _, key = stored.rpartition("/")
            states[name][key] = file.get_tensor(stored)
    for name, state in states.items():
        optimizer.load_state(name, state)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
