"""Compares a live model with its files, or loads it from them, a few megabytes at a time."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo_trainer.errors import UserError
from grpo_trainer.models.files import weight_files
from grpo_trainer.models.loading import distinct_tensors, load_model, weightless_model
from grpo_trainer.models.trained import require_trainable
from grpo_trainer.ranks import team
from grpo_trainer.ranks.sharding import corner, local, shard

log = logging.getLogger(__name__)

CHUNK_BYTES = 4 * 2**20

Part = tuple[Tensor, tuple[int, ...]]
"""A live tensor, and where in the stored one it begins."""


def own_model(model_name: str, dtype: str) -> PreTrainedModel:
    """The trainer's own copy. Of several ranks, each reads only its shards."""
    require_trainable(model_name)
    if team.current.size == 1:
        return load_model(model_name, getattr(torch, dtype), team.current.device)
    model = weightless_model(model_name, getattr(torch, dtype))
    if getattr(model.config, "quantization_config", None):  # Its numbers mean nothing without their scales.
        raise UserError(
            f"'{model_name}' is quantised, so it cannot be read in shards",
            "pass --trainer-procs 1",
            code="model_quantised",
        )
    shard(model, {})
    load_into(model, model_name)
    return model


def load_into(model: PreTrainedModel, model_name: str) -> None:
    StoredWeights(model_name, model, shards_of(model)).restore()


def shards_of(model: nn.Module) -> dict[str, Part]:
    return {name: (local(each), corner(each)) for name, each in distinct_tensors(model).items()}


def window(start: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(start, shape, strict=True))


class StoredWeights:
    def __init__(self, model_name: str, model: PreTrainedModel, parts: Mapping[str, Part]) -> None:
        self._model_name = model_name
        self._dtype = model.dtype
        self._parts = parts
        stored, tensors = _stored_tensors(model_name), model.state_dict(keep_vars=True)
        first_names: dict[int, str] = {}
        self._found: dict[str, tuple[Path, str]] = {}
        for name, tensor in tensors.items():
            first = first_names.setdefault(id(tensor), name)  # A tied tensor may be stored under either name.
            for key in (name, name.removeprefix(f"{model.base_model_prefix}.")):
                if first in parts and key in stored and stored[key][1] == list(tensor.shape):
                    self._found.setdefault(first, (stored[key][0], key))
        # Some files hold tensors that transformers renames or merges as it loads them.
        self._absent = [name for name in parts if name not in self._found]

    def verify(self) -> None:
        """Equal shapes would hide a swap of K and V, or another checkpoint in the same folder."""
        if self._absent:
            log.warning(
                "%d tensors are in no safetensors file under their own name, so go uncompared", len(self._absent)
            )
        for name, live, stored in self._chunks():
            if not torch.equal(live, stored.to(live)):
                raise UserError(
                    f"The server's {name} differs from the files of '{self._model_name}'",
                    "start the server again, or if it rearranges this model, use --use-shared-memory",
                    code="weights_differ",
                )

    def restore(self) -> None:
        for _, live, stored in self._chunks():
            live.copy_(stored)
        if self._absent:  # Only transformers' own loader can make these.
            if team.current.size > 1:
                log.warning(
                    "the files hold %s in another form, so each rank loads a passing whole copy", self._absent[0]
                )
            loaded = load_model(self._model_name, self._dtype).state_dict()
            for name in self._absent:
                live, start = self._parts[name]
                live.copy_(loaded[name][window(start, live.shape)])

    def _chunks(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        for name, (path, key) in self._found.items():
            live, start = self._parts[name]
            rows = max(CHUNK_BYTES // (math.prod(live.shape[1:]) * live.element_size() or 1), 1)
            for first in range(0, len(live) if live.ndim else 1, rows):
                # Opened for each chunk, because the pages that were read stay mapped until the file is closed.
                with safe_open(path, "pt") as file:
                    if live.ndim:
                        chunk = live[first : first + rows]
                        yield name, chunk, file.get_slice(key)[window((start[0] + first, *start[1:]), chunk.shape)]
                    else:
                        yield name, live, file.get_tensor(key)


def _stored_tensors(model_name: str) -> dict[str, tuple[Path, list[int]]]:
    """Each one's file and shape."""
    stored: dict[str, tuple[Path, list[int]]] = {}
    for path in weight_files(model_name):
        with safe_open(path, "pt") as file:
            stored |= {key: (path, file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return stored
