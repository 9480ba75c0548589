"""Devices, and memory that two processes can map. Here, and in channels.py, a CPU and a GPU differ."""

import ctypes
import mmap
import os
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from grpo_trainer.bridge.allocator import unshareable_settings
from grpo_trainer.errors import Unsupported, UserError
from grpo_trainer.wire.weights import CudaAllocation, SharedFile

Block = SharedFile | CudaAllocation

_ALIGNMENT_BYTES = 64
_FILE_PREFIX = "grpo-weights-"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def device_id(device: torch.device) -> str:
    """The same in every process, however each numbers its GPUs."""
    return f"GPU-{_gpu_uuid(device.index or 0)}" if device.type == "cuda" else "cpu"


def nccl_version(device: torch.device) -> str | None:
    return ".".join(map(str, torch.cuda.nccl.version())) if device.type == "cuda" else None


def nccl_cumem(device: torch.device) -> bool | None:
    """Whether NCCL allocates with CUDA's cuMem calls. Two processes on one host that disagree cannot connect."""
    return os.environ.get("NCCL_CUMEM_ENABLE") != "0" if device.type == "cuda" else None


def use_own_stream(device: torch.device) -> None:
    """Put the calling thread on this GPU, and on a stream apart from the engine's.

    Call it once in a thread's life: torch reuses freed memory only on the stream that allocated it.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))


def release_cached_gpu_memory() -> None:
    """So that another process can have it. Without a GPU, this does nothing."""
    torch.cuda.empty_cache()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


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


def release_freed_memory() -> None:
    """glibc keeps freed blocks for reuse, which would leave the process as large as with a private copy."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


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
            blocks[storage.data_ptr()] = CudaAllocation(_gpu_uuid(index), *handles)
    return blocks


def _open_cuda(block: CudaAllocation) -> Tensor:
    # The two processes may number their GPUs differently.
    index = next((each for each in range(torch.cuda.device_count()) if _gpu_uuid(each) == block.gpu_uuid), None)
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
        raise Unsupported(
            f"CUDA IPC does not work here ({cause})",
            "use --use-shared-memory, or lora_only with --no-single-copy",
            code="cuda_ipc_unavailable",
        ) from error


def _gpu_uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
