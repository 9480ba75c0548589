"""Where each of a model's tensors lies in its files, which may name it otherwise or hold it in several pieces."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo_trainer.base.model_files import weight_files
from grpo_trainer.model.internals import LoadingRules, in_stored_form

CHUNK_BYTES = 4 * 2**20

Pieces = dict[str, list[str]]
"""The keys that are merged into one tensor, by the pattern that they match, such as each expert's gate_proj."""


def window(start: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(start, shape, strict=True))


class StoredLayout:
    """A model's safetensors files, read by transformers' own rules. A *key* is in a file, and a *name* in the model."""

    def __init__(self, model_name: str, model: PreTrainedModel) -> None:
        self._model, self._rules = model, LoadingRules(model)
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        for path in weight_files(model_name):
            with safe_open(path, "pt") as file:
                self._paths |= dict.fromkeys(file.keys(), path)
                self.shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        self._targets = {key: self._rules.target(key) for key in sorted(self._paths, key=_numbers_in)}

        tensors = model.state_dict(keep_vars=True)
        plain = {name: key for key, (name, pattern) in self._targets.items() if pattern is None}
        first_names: dict[int, str] = {}
        self._keys: dict[str, str] = {}
        for name, tensor in tensors.items():
            first = first_names.setdefault(id(tensor), name)  # A tied tensor may be stored under either name.
            if name in plain and self.shapes[plain[name]] == list(tensor.shape):
                self._keys.setdefault(first, plain[name])

        merged: dict[str, Pieces] = {}
        for key, (target, pattern) in self._targets.items():
            if pattern is not None and target in tensors:
                merged.setdefault(target, {}).setdefault(pattern, []).append(key)
        self._merged = {
            name: (target, pieces)
            for target, pieces in merged.items()
            for name, made in self._convert(target, pieces, self._weightless).items()
            if name in tensors and made.shape == tensors[name].shape
        }

    def holds(self, name: str) -> bool:
        return name in self._keys or name in self._merged

    def chunks(self, name: str, live: Tensor, start: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """The live part that begins at `start`, beside its stored values: a few megabytes or an expert at a time."""
        if name in self._merged:
            yield from self._merged_chunks(name, live, start)
        elif not live.ndim:
            yield live, self.tensor(self._keys[name])
        else:
            key, rows = self._keys[name], max(CHUNK_BYTES // (math.prod(live.shape[1:]) * live.element_size() or 1), 1)
            for first in range(0, len(live), rows):
                chunk = live[first : first + rows]
                # Opened for each chunk, because the pages that were read stay mapped until the file is closed.
                with safe_open(self._paths[key], "pt") as file:
                    yield chunk, file.get_slice(key)[window((start[0] + first, *start[1:]), chunk.shape)]

    def tensor(self, key: str) -> Tensor:
        with safe_open(self._paths[key], "pt") as file:
            return file.get_tensor(key)

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of the model's tensors, under the keys and in the pieces that these files have."""
        others = {name: each for name, each in tensors.items() if name not in self._keys}
        renamed = {self._keys[name]: each for name, each in tensors.items() if name in self._keys}
        return renamed | in_stored_form(self._model, others)

    def unloaded_keys(self) -> list[str]:
        """Those of modules that the model lacks, such as a tower. A loaded layer's own scales are not among them."""
        owners = {name.rpartition(".")[0] for name in self._model.state_dict()}
        return [key for key, (name, _) in self._targets.items() if _deepest_module(self._model, name) not in owners]

    def _merged_chunks(self, name: str, live: Tensor, start: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        target, pieces = self._merged[name]
        shape = self._convert(target, pieces, self._weightless)[name].shape

        def of_row(row: int) -> Pieces:
            return {pattern: keys[row : row + 1] for pattern, keys in pieces.items()}

        one_a_row = all(len(keys) == shape[0] for keys in pieces.values())
        if one_a_row and self._convert(target, of_row(0), self._weightless)[name].shape == (1, *shape[1:]):
            for row, chunk in enumerate(live.unbind(), start[0]):
                yield chunk, self._convert(target, of_row(row), self.tensor)[name][0][window(start[1:], chunk.shape)]
        else:
            yield live, self._convert(target, pieces, self.tensor)[name][window(start, live.shape)]

    def _convert(self, target: str, pieces: Pieces, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        return self._rules.convert(target, {pattern: list(map(read, keys)) for pattern, keys in pieces.items()})

    def _weightless(self, key: str) -> Tensor:
        return torch.empty(self.shapes[key], device="meta")


def _numbers_in(key: str) -> list[int]:
    """To sort by, so that expert 10 comes after expert 9."""
    return [int(each) for each in re.findall(r"\d+", key)]


def _deepest_module(model: nn.Module, name: str) -> str:
    """The longest beginning of a tensor's name that is the path of a module."""
    path: list[str] = []
    for step in name.split("."):
        if not isinstance(child := getattr(model, step, None), nn.Module):
            break
        model, path = child, [*path, step]
    return ".".join(path)
