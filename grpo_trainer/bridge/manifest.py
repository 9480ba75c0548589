"""Maps a worker's tensors. Every one is matched in both directions, or none is."""

import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.bridge.memory import open_block
from grpo_trainer.bridge.parts import is_part_of
from grpo_trainer.errors import UserError, listed
from grpo_trainer.wire.weights import Manifest, TensorPlace

REMEDY = "use --weight-bridge-mode shared_vllm --use-shared-memory, which copies them"


def mapped_views(model: PreTrainedModel, manifest: Manifest, cut: bool = False) -> dict[str, Tensor]:
    """The worker's tensor for each of the model's names; if `cut`, it may be a part. Tied names have the same."""
    own: dict[str, Tensor] = model.state_dict(keep_vars=True)
    tied: dict[int, list[str]] = {}
    for name, tensor in own.items():
        tied.setdefault(id(tensor), []).append(name)
    places = _match(list(tied.values()), own, manifest.tensors, cut)

    blocks = [open_block(block) for block in manifest.blocks]
    _require_sound(dict(zip((names[0] for names in tied.values()), places, strict=True)), blocks, own)
    views = [_view(blocks[place.block], place) for place in places]
    return {name: view for names, view in zip(tied.values(), views, strict=True) for name in names}


def _match(
    tied: list[list[str]], own: dict[str, Tensor], served: dict[str, TensorPlace], cut: bool
) -> list[TensorPlace]:
    """The place of each set of tied names. The server need list only one name of a set."""
    missing = [names[0] for names in tied if not any(name in served for name in names)]
    unknown = [name for name in served if name not in own]
    if missing or unknown:
        faults = [f"the server lacks {listed(missing)}"] if missing else []
        faults += [f"the trainer's model lacks {listed(unknown)}"] if unknown else []
        raise UserError(f"Cannot share the weights, as {' and '.join(faults)}", REMEDY, code="tensors_unmatched")

    owners: dict[TensorPlace, str] = {}
    for names in tied:
        place, *others = {served[name] for name in names if name in served}
        if others:
            raise UserError(
                f"The model ties {listed(names)}, but the server holds them apart", REMEDY, code="ties_differ"
            )
        if place in owners:
            raise UserError(
                f"The server ties {owners[place]} to {names[0]}, but the model does not", REMEDY, code="ties_differ"
            )
        if place.shape != (shape := tuple(own[names[0]].shape)) and not (cut and is_part_of(shape, place.shape)):
            raise UserError(
                f"{names[0]} has shape {place.shape} on the server and {shape} in the model",
                REMEDY,
                code="shape_differs",
            )
        owners[place] = names[0]
    return list(owners)


def _require_sound(places: dict[str, TensorPlace], blocks: list[Tensor], own: dict[str, Tensor]) -> None:
    """Each tensor lies whole in a block, apart from the others, and holds the kind of number that the model expects."""
    last_end = (-1, 0)
    for name, place in sorted(places.items(), key=lambda each: (each[1].block, each[1].offset_bytes)):
        dtype = vars(torch).get(place.dtype)
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point == own[name].is_floating_point()):
            raise UserError(
                f"{name} is {place.dtype} on the server and {own[name].dtype} in the model",
                REMEDY,
                code="dtype_differs",
            )
        start, end = place.offset_bytes, place.offset_bytes + math.prod(place.shape) * dtype.itemsize
        inside = 0 <= place.block < len(blocks) and 0 <= start <= end <= len(blocks[place.block])
        if not inside or start % dtype.itemsize or (place.block, start) < last_end:
            raise UserError(
                f"The server places {name} outside its memory, or over another tensor", REMEDY, code="manifest_unsound"
            )
        last_end = place.block, end


def _view(block: Tensor, place: TensorPlace) -> Tensor:
    dtype: torch.dtype = getattr(torch, place.dtype)
    size_bytes = math.prod(place.shape) * dtype.itemsize
    view = block[place.offset_bytes : place.offset_bytes + size_bytes].view(dtype).view(place.shape)
    # DLPack gives the same memory a storage of its own; else saving would take neighbours for ties, and clone them.
    return torch.from_dlpack(view)
