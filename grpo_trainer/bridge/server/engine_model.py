"""An engine's model in one worker, as the bridges need it: to export, to load, or to patch with a delta."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from grpo_trainer.base.devices import dtype_name
from grpo_trainer.bridge.common.checksums import bits_of
from grpo_trainer.bridge.common.shared_memory import offset_of_shard, share
from grpo_trainer.errors import Unsupported
from grpo_trainer.wire.weights import Manifest, TensorPlace


class EngineModel(Protocol):
    """Tensors go by their names in transformers. A method raises Unsupported for what the engine cannot do."""

    device: torch.device
    rank: int

    @property
    def takes_adapters(self) -> bool:
        """False if the engine has no LoRA for this model, however it is started."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the whole model's tensors, a tied one once."""

    def views(self) -> Mapping[str, Tensor]:
        """This worker's part of each tensor, read from the parameters that the model computes with now."""

    def shareable(self) -> Iterable[Tensor]:
        """The tensors that the views lie in."""

    def load(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        """Take a whole model's tensors. Each is valid only until the next is drawn."""

    def add_adapter(self, number: int, folder: Path) -> Mapping[str, Tensor]:
        """Load a LoRA adapter. Returns those of its tensors that the engine will apply, under peft's names."""

    def remove_adapter(self, number: int) -> None: ...


def export(parameters: Iterable[Tensor], checkpoint_views: Callable[[], Mapping[str, Tensor]]) -> Manifest:
    """Share the parameters, and describe them by checkpoint name. Sharing may move them, so the views come after."""
    blocks = share(parameters)
    numbers = {address: number for number, address in enumerate(blocks)}
    places = {}
    for name, view in checkpoint_views().items():
        if not view.is_contiguous():
            raise Unsupported(f"The server has rearranged {name}, so it cannot be shared", code="layout_rearranged")
        offset_bytes = int(view.storage_offset()) * view.element_size()
        block = numbers[view.untyped_storage().data_ptr()]
        places[name] = TensorPlace(block, offset_bytes, tuple(view.shape), dtype_name(view.dtype))
    return Manifest(list(blocks.values()), places)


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
            start = flat.new_tensor(offset_of_shard(shape, tuple(view.shape), rank, workers))
            places = torch.stack(torch.unravel_index(flat, shape), dim=1) - start
            inside = ((places >= 0) & (places < flat.new_tensor(view.shape))).all(dim=1)
            view[tuple(places[inside].T)] = bits[inside]
