"""The server's side of single-copy, for any engine."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from grpo_trainer.bridge.memory import dtype_name, share
from grpo_trainer.errors import UserError
from grpo_trainer.wire.weights import Manifest, Sentinels, TensorPlace


def export(parameters: Iterable[Tensor], checkpoint_views: Callable[[], Mapping[str, Tensor]]) -> Manifest:
    """Share the parameters, and describe them by checkpoint name. Sharing may move them, so the views come after."""
    blocks = share(parameters)
    numbers = {address: number for number, address in enumerate(blocks)}
    places = {}
    for name, view in checkpoint_views().items():
        if not view.is_contiguous():
            raise UserError(
                f"The server has rearranged {name}, so it cannot be shared",
                "use --use-shared-memory",
                code="layout_rearranged",
            )
        offset_bytes = int(view.storage_offset()) * view.element_size()
        block = numbers[view.untyped_storage().data_ptr()]
        places[name] = TensorPlace(block, offset_bytes, tuple(view.shape), dtype_name(view.dtype))
    return Manifest(list(blocks.values()), places)


def sentinel_cells(tensor: Tensor) -> Tensor:
    """A view of the first and the last element."""
    flat = tensor.detach().view(-1)
    return flat[:: max(len(flat) - 1, 1)]


@torch.no_grad()
def read_sentinels(tensors: Mapping[str, Tensor]) -> Sentinels:
    return {name: sentinel_cells(tensor).tolist() for name, tensor in tensors.items()}
