"""The messages that copy weights or an adapter to a server. docs/server-routes.md describes them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from grpo_trainer.wire.weights import Claim, CudaAllocation, SharedFile

OPEN_GROUP_PATH = "/init_weight_update_communicator"
UPDATE_PATH = "/update_weight"
SLEEP_PATH = "/sleep"
WAKE_PATH = "/wake_up"

Checksums = dict[str, tuple[int, int]]
"""For each tensor, how many elements it has, and their checksum."""


def adapter_key(layer: str, matrix: Literal["A", "B"]) -> str:
    """A tensor's name in peft's files."""
    return f"base_model.model.{layer}.lora_{matrix}.weight"


class OpenGroup(Claim):
    """Where the workers meet the trainer, and what each update will hold, in the order that it is sent."""

    master_address: str
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    world_size: int
    backend: Literal["nccl", "gloo", "ipc"]
    names: list[str]
    dtypes: list[str]
    shapes: list[tuple[int, ...]]
    rank_offset: int = 1
    group_name: str = "weights"
    bucket_bytes: Annotated[int, Meta(ge=0, le=2**34)] = 0
    """With 0, each tensor travels alone."""
    timeout: Annotated[float, Meta(gt=0, le=86_400)] = 60.0
    nccl_version: str | None = None
    exported_buckets: tuple[SharedFile | CudaAllocation, ...] = ()
    """With the backend `ipc`: for each worker, the memory through which everything passes."""
    nccl_cumem: bool | None = None
    """False if the trainer has NCCL_CUMEM_ENABLE=0."""
    warm_up: bool = False
    """Whether the group begins with a broadcast of one byte, in which NCCL makes its connections."""


class Update(Claim):
    """Announces a copy of the weights, with the checksums that the server must arrive at."""

    checksums: Checksums


class FilePart(Claim):
    """A piece of an adapter or a delta, as a safetensors file. An offset of 0 begins a new one."""

    offset: int
    content: bytes


class StageAdapter(Update):
    config: dict[str, Any]
    """What peft would write to adapter_config.json."""


class Sleep(Struct):
    level: Literal[1, 2] = 1
    """1 moves the weights to the CPU, and 2 discards them."""
    attempt: str | None = None


class Wake(Struct):
    tags: Literal["weights", "kv_cache"] | None = None
    attempt: str | None = None
