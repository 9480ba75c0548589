"""Lets SGLang's LoRA code run without a GPU. It asks for pinned memory, which only a GPU's driver gives."""

from collections.abc import Callable

import torch
from torch import Tensor


def do_without_pinned_memory() -> None:
    """For the rest of this process, which must be one of SGLang's own."""
    setattr(Tensor, "pin_memory", lambda tensor: tensor)  # noqa: B010 - mypy refuses to assign to a method.
    for name in ("tensor", "zeros"):
        setattr(torch, name, _unpinned(getattr(torch, name)))


def _unpinned(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *arguments, **options: make(*arguments, **options | {"pin_memory": False})
