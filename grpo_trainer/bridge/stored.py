"""Compares a live model with its files, or restores it from them, a few megabytes at a time."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.errors import UserError
from grpo_trainer.model_files import weight_files
from grpo_trainer.models import load_model

log = logging.getLogger(__name__)

CHUNK_BYTES = 4 * 2**20


class StoredWeights:
    def __init__(self, model_name: str, model: PreTrainedModel) -> None:
        self._model_name = model_name
        self._model = model
        files = _files_by_key(model_name)
        tensors: dict[str, Tensor] = model.state_dict()
        found: dict[int, tuple[str, Tensor, Path, str]] = {}
        for name, tensor in tensors.items():
            for key in (name, name.removeprefix(f"{model.base_model_prefix}.")):
                if key in files:
                    found.setdefault(tensor.data_ptr(), (name, tensor, files[key], key))
        self._found = list(found.values())
        # Some files hold tensors that transformers renames or merges as it loads them.
        self._absent = [name for name, tensor in tensors.items() if tensor.data_ptr() not in found]

    def verify(self) -> None:
        """Equal shapes would hide a swap of K and V, or another checkpoint in the same folder."""
        if self._absent:
            log.warning(
                "%d tensors are in no safetensors file under their own name, so go uncompared", len(self._absent)
            )
        for name, live, stored in self._chunks():
            if not torch.equal(live, stored.to(live)):
                raise UserError(
                    f"The server's {name} differs from the files of '{self._model_name}'; "
                    "start the server again, or if it rearranges this model, use --use-shared-memory."
                )

    def restore(self) -> None:
        for _, live, stored in self._chunks():
            live.copy_(stored)
        if self._absent:  # Only transformers' own loader can make these, at the cost of a passing copy.
            loaded, tensors = load_model(self._model_name, self._model.dtype).state_dict(), self._model.state_dict()
            for name in self._absent:
                tensors[name].copy_(loaded[name])

    def _chunks(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        for name, tensor, path, key in self._found:
            rows = max(CHUNK_BYTES * len(tensor) // tensor.nbytes, 1) if tensor.ndim else 1
            for start in range(0, len(tensor) if tensor.ndim else 1, rows):
                # Opened for each chunk, because the pages that were read stay mapped until the file is closed.
                with safe_open(path, "pt") as file:
                    if tensor.ndim:
                        yield name, tensor[start : start + rows], file.get_slice(key)[start : start + rows]
                    else:
                        yield name, tensor, file.get_tensor(key)


def _files_by_key(model_name: str) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in weight_files(model_name):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    return files
