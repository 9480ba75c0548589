"""The server's side of sparse sync."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from grpo_trainer.bridge.parts import corner_of_part


def apply_delta(
    path: Path, views: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], rank: int, workers: int
) -> None:
    """In a worker: write the changed elements that lie in its part of each tensor. The checksums come afterwards."""
    with safe_open(path, "pt") as file:
        for key in (each.removesuffix("/gaps") for each in file.keys() if each.endswith("/gaps")):  # noqa: SIM118
            name = key.partition("/")[0]
            view, shape = bits_of(views[name]), shapes[name]
            flat = file.get_tensor(f"{key}/gaps").long().to(view.device).cumsum(0)
            bits = file.get_tensor(f"{key}/bits").to(view.device)
            if view.shape == shape:
                view.view(-1)[flat] = bits
                continue
            start = flat.new_tensor(corner_of_part(shape, tuple(view.shape), rank, workers))
            places = torch.stack(torch.unravel_index(flat, shape), dim=1) - start
            inside = ((places >= 0) & (places < flat.new_tensor(view.shape))).all(dim=1)
            view[tuple(places[inside].T)] = bits[inside]


def bits_of(tensor: Tensor) -> Tensor:
    """As numbers, NaN would always differ, and the two zeros never."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
