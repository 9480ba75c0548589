"""The optimizer's state on disk. Each rank writes its own shards, and any number of ranks can read them.

torch.distributed.checkpoint does that, in its safetensors form, since its usual one unpickles the metadata.
"""

import json
import warnings
from collections.abc import Callable, Mapping
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from grpo_trainer.ranks import team
from grpo_trainer.ranks.saving import FILE_BYTES
from grpo_trainer.ranks.sharding import local, placed_like
from grpo_trainer.trainer.optimizer import Optimizer

ABOUT_FILE = "optimizer.json"
"""Each parameter's `numbers`, its `scalars`, which are tensors without an axis, and the names of its `tensors`."""


def save_optimizer(optimizer: Optimizer, folder: Path) -> None:
    about: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for name, state in optimizer.state():
        entry = about.setdefault(name, {"numbers": {}, "scalars": {}, "tensors": []})
        for key, value in state.items():
            if not isinstance(value, Tensor):
                entry["numbers"][key] = value
            elif value.ndim == 0:
                entry["scalars"][key] = value.item()
            else:
                entry["tensors"].append(key)
                # safetensors refuses tensors that share memory, as the small tables of an 8-bit optimizer do.
                own = value.clone() if value.numel() <= 256 else value
                tensors[f"{name}/{key}"] = placed_like(optimizer.parameter(name), own)
    if tensors:
        writer = dcp.HuggingFaceStorageWriter(str(folder), _file_numbers(tensors), save_distributed=True)
        _call(dcp.save, tensors, storage_writer=writer, no_dist=team.current.size == 1)
    if team.current.rank == 0:
        (folder / ABOUT_FILE).write_text(json.dumps(about))


def load_optimizer(optimizer: Optimizer, folder: Path, weights: Mapping[str, Tensor]) -> None:
    """The host holds about one file's worth at a time. `weights` serve as masters where the state has none."""
    about = json.loads((folder / ABOUT_FILE).read_bytes())
    reader = dcp.HuggingFaceStorageReader(str(folder))
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    for names in _portions(optimizer, about):
        tensors = {}
        for name in names:
            parameter = optimizer.parameter(name)
            for key in about[name]["tensors"]:
                found = stored[f"{name}/{key}"]
                shape = local(parameter).shape if found.size == parameter.shape else found.size
                tensors[f"{name}/{key}"] = placed_like(parameter, torch.empty(shape, dtype=found.properties.dtype))
        if tensors:
            _call(dcp.load, tensors, storage_reader=reader, no_dist=True)
        for name in names:
            entry = about[name]
            state = entry["numbers"] | {key: torch.tensor(value) for key, value in entry["scalars"].items()}
            state |= {key: local(tensors.pop(f"{name}/{key}")) for key in entry["tensors"]}
            optimizer.load_state(name, state, weights.get(name))


def _portions(optimizer: Optimizer, about: dict[str, Any]) -> list[list[str]]:
    """The parameters' names, in runs whose state on this rank comes to about FILE_BYTES."""
    sizes = (4 * len(entry["tensors"]) * local(optimizer.parameter(name)).numel() for name, entry in about.items())
    numbered = zip(about, (end // FILE_BYTES for end in accumulate(sizes)), strict=True)
    return [[name for name, _ in run] for _, run in groupby(numbered, key=lambda each: each[1])]


def _file_numbers(tensors: dict[str, Tensor]) -> dict[str, int]:
    """The writer holds a file in memory twice, so each is a small part of the state."""
    sizes = [each.numel() * each.element_size() // team.current.size for each in tensors.values()]
    most = min(max(sum(sizes) // 16, 2**26), FILE_BYTES)
    return {name: 1 + (end - size) // most for name, size, end in zip(tensors, sizes, accumulate(sizes), strict=True)}


def _call(function: Callable[..., Any], tensors: dict[str, Tensor], **options: Any) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of a lone process.
            function(tensors, **options)
    except dcp.CheckpointException as error:  # It is no Exception.
        raise OSError(str(next(iter(error.failures.values()))[0])) from None
