"""Memory that two processes can map, and where a tensor-parallel worker's shard lies in the full tensor."""

import mmap
import os
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from grpo_trainer.base.devices import gpu_uuid, release_freed_memory
from grpo_trainer.base.gpus import unshareable_settings
from grpo_trainer.errors import Unsupported, UserError
from grpo_trainer.wire.weights import CudaAllocation, SharedFile

Block = SharedFile | CudaAllocation

_ALIGNMENT_BYTES = 64
_FILE_PREFIX = "grpo-weights-"
Shape = tuple[int, ...]


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def share(tensors: Iterable[Tensor]) -> dict[int, Block]:
    """Make the tensors mappable. Returns a handle for each storage that holds them, by the storage's address."""
    distinct = list({id(tensor): tensor for tensor in tensors}.values())
    return _share_cuda(distinct) if distinct[0].is_cuda else _move_to_shared_file(distinct)


def open_block(block: Block) -> Tensor:
    """Map another process's block, as bytes."""
    return _open_cuda(block) if isinstance(block, CudaAllocation) else _open_shared_file(block)


def _move_to_shared_file(tensors: list[Tensor]) -> dict[int, Block]:
    """The file has no path, so it cannot outlive its users, and a container's small /dev/shm does not limit it."""
    spans = [aligned(tensor.nbytes) for tensor in tensors]
    name = f"{_FILE_PREFIX}{uuid.uuid4().hex}"
    descriptor = os.memfd_create(name)
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, sum(spans))
    mapping = mmap.mmap(descriptor, sum(spans))
    weakref.finalize(mapping, os.close, descriptor)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    for tensor, span in zip(tensors, memory.split(spans), strict=True):
        tensor.data = span[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        release_freed_memory()
    return {memory.data_ptr(): SharedFile(os.getpid(), descriptor, name, sum(spans))}


def _open_shared_file(block: SharedFile) -> Tensor:
    path = f"/proc/{block.pid}/fd/{block.descriptor}"
    with suppress(OSError, ValueError, OverflowError):
        # Only memory that one of our roles made, and never a file that some process happens to have open.
        if block.name.startswith(_FILE_PREFIX) and os.readlink(path) == f"/memfd:{block.name} (deleted)":
            with open(path, "r+b") as file:
                return torch.frombuffer(mmap.mmap(file.fileno(), block.size_bytes), dtype=torch.uint8)
    raise UserError(
        "The trainer and the server cannot reach each other's memory",
        "run them as the same user, on the same host and in the same container",
        code="memory_unreachable",
    )


def _share_cuda(tensors: list[Tensor]) -> dict[int, Block]:
    for variable, setting in unshareable_settings():
        raise Unsupported(
            f"CUDA IPC cannot share memory under {variable}={setting}", "unset it", code="cuda_ipc_unavailable"
        )
    blocks: dict[int, Block] = {}
    for storage in (tensor.untyped_storage() for tensor in tensors):
        if storage.data_ptr() not in blocks:
            with _cuda_ipc():
                index, *handles = storage._share_cuda_()
            blocks[storage.data_ptr()] = CudaAllocation(gpu_uuid(index), *handles)
    return blocks


def _open_cuda(block: CudaAllocation) -> Tensor:
    # The two processes may number their GPUs differently.
    index = next((each for each in range(torch.cuda.device_count()) if gpu_uuid(each) == block.gpu_uuid), None)
    if index is None:
        raise Unsupported(
            f"The weights are on GPU-{block.gpu_uuid}, which the trainer and the server do not both see",
            "run them on one host, with that GPU in CUDA_VISIBLE_DEVICES",
            code="gpu_not_visible",
        )
    torch.cuda.init()
    with _cuda_ipc():
        storage = torch.UntypedStorage._new_shared_cuda(
            index,
            block.handle,
            block.size_bytes,
            block.offset_bytes,
            block.counter_handle,
            block.counter_offset,
            block.event_handle,
            block.event_sync_required,
        )
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@contextmanager
def _cuda_ipc() -> Iterator[None]:
    """Turn a failure of CUDA IPC, which WSL2 and some containers lack, into a refusal that a bridge can get around."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise Unsupported(f"CUDA IPC does not work here ({cause})", code="cuda_ipc_unavailable") from error


def shard_axis(whole: Shape, part: Shape) -> int | None:
    """None for a tensor that every worker holds whole."""
    return next((axis for axis, sizes in enumerate(zip(whole, part, strict=True)) if sizes[0] != sizes[1]), None)


def offset_of_shard(whole: Shape, part: Shape, rank: int, workers: int) -> Shape:
    """Where a worker's part begins. Neighbours hold the same KV head if there are few, and a vocabulary ends short."""
    start = [0] * len(whole)
    if (axis := shard_axis(whole, part)) is not None and part[axis]:
        copies, rest = divmod(part[axis] * workers, whole[axis])
        start[axis] = rank // (1 if rest else copies) * part[axis]
        if part[axis] * workers < whole[axis]:
            start[axis] = whole[axis] - part[axis]
    return tuple(start)


def is_shard_of(whole: Shape, part: Shape) -> bool:
    if len(whole) != len(part):
        return False
    differing = [(own, full) for own, full in zip(part, whole, strict=True) if own != full]
    return len(differing) <= 1 and all(0 <= own < full for own, full in differing)
