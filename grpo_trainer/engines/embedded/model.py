"""The embedded engine's weights: loaded in place, put to sleep, and adapted row by row."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from grpo_trainer.base.devices import release_cached_gpu_memory, release_freed_memory
from grpo_trainer.base.model_files import ADAPTER_FILE
from grpo_trainer.model.loading import distinct_tensors, linear_layers
from grpo_trainer.wire.transfers import adapter_key

LowRank = dict[nn.Module, tuple[Tensor, Tensor]]
"""An adapter: A and B, for each layer that it changes."""


class EmbeddedModel:
    """The embedded engine's model, as the bridges need it."""

    rank = 0
    takes_adapters = True

    def __init__(self, model: PreTrainedModel) -> None:
        self.device: torch.device = model.device
        self.adapters: dict[int, LowRank] = {}
        self._model = model
        self._shapes = {name: tuple(each.shape) for name, each in distinct_tensors(model).items()}
        self._parked: dict[str, Tensor] = {}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def views(self) -> Mapping[str, Tensor]:
        return distinct_tensors(self._model)

    def shareable(self) -> Iterable[Tensor]:
        return self._model.state_dict(keep_vars=True).values()

    def load(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        own = self.views()
        for name, tensor in tensors:
            own[name].copy_(tensor)

    def add_adapter(self, number: int, folder: Path) -> Mapping[str, Tensor]:
        sent = load_file(folder / ADAPTER_FILE)
        applied: dict[str, Tensor] = {}
        self.adapters[number] = {}
        for name, layer in linear_layers(self._model).items():
            keys = adapter_key(name, "A"), adapter_key(name, "B")
            if all(key in sent for key in keys):
                a, b = (sent[key].to(self.device, self._model.dtype, copy=True) for key in keys)
                self.adapters[number][layer] = a, b
                applied |= dict(zip(keys, (a, b), strict=True))
        return applied

    def remove_adapter(self, number: int) -> None:
        self.adapters.pop(number, None)

    def sleep(self, level: int) -> None:
        for name, parameter in self._model.named_parameters():
            if level == 1 and parameter.numel():
                self._parked[name] = parameter.data.cpu()
            parameter.data = parameter.new_empty(0)
        if level == 2:
            self._parked.clear()
        release_cached_gpu_memory()
        release_freed_memory()

    def wake(self) -> None:
        for name, parameter in self._model.named_parameters():
            kept = self._parked.pop(name, None)
            parameter.data = parameter.new_empty(self._shapes[name]) if kept is None else kept.to(self.device)


@contextmanager
def adapted(by_row: list[LowRank | None]) -> Iterator[None]:
    """Apply each row's own adapter in the forward passes within. The model itself stays as it is."""
    hooks = []
    for adapter in {id(each): each for each in by_row if each}.values():
        some = [row for row, each in enumerate(by_row) if each is adapter]
        rows = slice(None) if len(some) == len(by_row) else some
        hooks += [
            layer.register_forward_hook(partial(_add, *pair, rows, len(by_row))) for layer, pair in adapter.items()
        ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _add(
    a: Tensor, b: Tensor, rows: slice | list[int], count: int, _: nn.Module, inputs: tuple, output: Tensor
) -> None:
    # Some models flatten rows and positions into one axis.
    output.view(count, -1, len(b))[rows] += linear(linear(inputs[0].reshape(count, -1, a.shape[1])[rows], a), b)
