"""Writes and reads a checkpoint: a plain model or adapter, with what a resume needs in a folder beside it."""

import os
import shutil
import tempfile
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from grpo_trainer.errors import UserError
from grpo_trainer.monitoring.checkpoints import ABOUT_FILE, Checkpoint, Progress
from grpo_trainer.ranks import team
from grpo_trainer.ranks.exhaustion import is_out_of_memory
from grpo_trainer.ranks.saving import save_model
from grpo_trainer.ranks.stored import load_into
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.optimizer_files import load_optimizer, save_optimizer

STATE_FOLDER = "training_state"
"""Apart, since vLLM would take any safetensors file beside the model for weights."""


def save_checkpoint(learner: Learner, progress: Progress, final: Path) -> None:
    """The folder appears whole or not at all."""
    partial = final.with_name(f".{final.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        save_model(learner.model, progress.base_model, partial)
        (partial / STATE_FOLDER).mkdir()
        team.everywhere(_save_state, learner, partial / STATE_FOLDER)
        files = {
            str(each.relative_to(partial)): each.stat().st_size
            for each in partial.rglob("*")
            if each.suffix == ".safetensors" or each.parent != partial
        }
        about = msgspec.structs.replace(progress, loss_scale=learner.loss_scale, file_sizes=files)
        (partial / ABOUT_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(about)) + b"\n")
        for path in (*partial.rglob("*"), partial):
            _flush(path)
        partial.rename(final)
        _flush(final.parent)
    except Exception as error:  # The libraries that write report a full disk each in its own way.
        raise UserError(
            f"Cannot write {final} ({error})",
            "the earlier checkpoints are whole, so make room and pass --resume",
            code="write_failed",
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def require_shared_disk(folder: Path) -> None:
    """Each rank writes its own shards, so find out now."""
    if team.current.size > 1:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".ranks-") as mark:
            seen = team.on_each(Path(mark.name).exists)
        if not all(seen):
            raise UserError(
                f"Rank {seen.index(False)} does not see {folder}",
                "put --save-path on a disk that all share",
                code="disk_not_shared",
            )


@torch.no_grad()
def restore(learner: Learner, checkpoint: Checkpoint) -> None:
    """On every rank."""
    model, folder = learner.model, checkpoint.folder
    weights = {}
    try:
        if hasattr(model, "active_peft_config"):
            from peft import set_peft_model_state_dict

            set_peft_model_state_dict(model, adapter := load_file(folder / "adapter_model.safetensors"))
            # An adapter that was saved in float32 has no masters, and a 16-bit model has just rounded it.
            weights = {name.removesuffix("weight") + "default.weight": each for name, each in adapter.items()}
        else:
            load_into(model, str(folder))
        load_optimizer(learner.optimizer, folder / STATE_FOLDER, weights)
    except (OSError, SafetensorError, RuntimeError, KeyError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"Cannot resume from {folder} ({cause})", "give --resume another checkpoint", code="cannot_resume"
        ) from error
    if model.dtype == torch.float16 and checkpoint.progress.loss_scale > 1:
        learner.loss_scale = checkpoint.progress.loss_scale


def _save_state(learner: Learner, folder: Path) -> None:
    save_optimizer(learner.optimizer, folder)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
