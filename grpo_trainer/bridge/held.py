"""What the server's side of a bridge needs from an engine's model, in one worker."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor


class HeldModel(Protocol):
    """Tensors go by their names in transformers. A method raises Unsupported for what the engine cannot do."""

    device: torch.device
    rank: int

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
