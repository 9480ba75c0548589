"""Weight versions, and the messages between a trainer and an inference server."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

WEIGHTS_PATH = "/v1/weights"
HEARTBEAT_SECONDS = 1.0
TRAINER_SILENCE_SECONDS = 10.0
"""A trainer that the server has not heard from for this long counts as dead."""
Sentinels = dict[str, list[float]]
"""The first and last element of each tensor."""


class WeightVersion(Struct, frozen=True):
    """Names one set of weights. Every start of a trainer is a new attempt, which counts from 0."""

    attempt: str
    number: Annotated[int, Meta(ge=0, lt=2**53)]

    def next(self) -> "WeightVersion":
        return WeightVersion(self.attempt, self.number + 1)


class ModelInfo(Struct, frozen=True):
    """What a server serves."""

    engine: str
    model: str
    dtype: str
    vocab_size: int
    max_model_len: int
    quantization: str | None = None
    """nf4 or fp4 for a 4-bit base that a trainer can hold too; else the engine's name for its method."""
    max_lora_rank: int | None = None
    """None is any rank, and 0 no adapter at all."""
    gpu_share: float | None = None
    """The share of each of its GPUs that the engine may take. None on a CPU."""
    unadaptable: tuple[str, ...] = ()
    """Kinds of linear layer, such as kv_b_proj, on which the engine would ignore an adapter."""
    images: bool = False
    """True if it holds the model's vision tower, and takes images."""
    image_size: int | None = None

    @property
    def in_four_bits(self) -> bool:
        return self.quantization in ("nf4", "fp4")

    @property
    def unlike_the_trainer(self) -> bool:
        """True if the engine holds its weights in a quantised form that no trainer does."""
        return bool(self.quantization) and not self.in_four_bits


class ServerInfo(Struct):
    """The answer to GET /v1/weights."""

    served: ModelInfo
    state: Literal["serving", "paused", "asleep", "torn"]
    weight_version: WeightVersion | None
    """None until a trainer attaches."""
    attached: bool = False
    """Whether a trainer is attached now."""


class Claim(Struct):
    """Says which trainer is calling."""

    attempt: str


class Attach(Claim):
    """A trainer's claim to a server."""

    closed: bool = False
    """Keep everyone else out until the trainer opens the server: it has yet to restore its weights."""


class Scoring(Struct):
    """The probe: the prompt's log-probs, and those of a few tokens that are sampled after it with this seed."""

    prompt: str | list[int]
    seed: int = 0
    images: list[str] = []


class WorkerInfo(Struct):
    """Where one of a server's workers runs."""

    device: str
    """A GPU's UUID, or else cpu."""
    nccl_version: str | None
    nccl_cumem: bool | None = None
    """False if the worker has NCCL_CUMEM_ENABLE=0."""


class Abilities(Struct, frozen=True):
    """What an engine can do with the model that it serves."""

    replaces: bool
    """It can take a copy of all weights."""
    adapts: bool
    """It can apply an adapter, if it is started with --enable-lora."""


class Attached(Struct):
    pristine: bool
    """Whether the weights are still the ones that the server loaded."""
    workers: list[WorkerInfo]


class SharedFile(Struct, tag="file"):
    """An anonymous file in a process's memory. Its name tells it from whatever reuses the pid and descriptor."""

    pid: int
    descriptor: int
    name: str
    size_bytes: int


class CudaAllocation(Struct, tag="cuda"):
    """The values that torch needs to open another process's CUDA storage."""

    gpu_uuid: str
    handle: bytes
    size_bytes: int
    offset_bytes: int
    counter_handle: bytes
    counter_offset: int
    event_handle: bytes | None
    event_sync_required: bool


class TensorPlace(Struct, frozen=True):
    """Where a contiguous tensor lies in one of a manifest's blocks."""

    block: int
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: str


class Manifest(Struct):
    """A server's weights under their checkpoint names. Tied tensors have the same place."""

    blocks: list[SharedFile | CudaAllocation]
    tensors: dict[str, TensorPlace]
