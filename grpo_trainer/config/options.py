"""Groups of flags. A role's config inherits its groups, and grpo-run's inherits them all.

Every `__post_init__` calls the next, so that a config runs the checks of all its groups.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Suppress, arg

from grpo_trainer.config.checks import in_range
from grpo_trainer.config.engines import EngineName


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class CodeOptions(Options):
    trust_remote_code: bool = False
    """Run the Python code that a model's files may hold."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions(CodeOptions):
    model_name: Annotated[str, arg(aliases=["--model"])]
    """A Hugging Face model name, or a folder."""


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    engine: EngineName = "auto"
    """auto takes vLLM where it is installed, and else the embedded transformers engine."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "half"] = "auto"
    """auto is float32 on a CPU, bfloat16 on a GPU, and float16 on a GPU without that, such as a T4. half is float16."""
    max_model_len: int | None = None
    """The longest prompt plus answer. By default the model's own length, or as much as fits vLLM's cache."""
    tensor_parallel_size: int = 1
    """How many workers split the model."""
    gpu_memory_utilization: Annotated[float | None, arg(aliases=["--vllm-gpu-memory-utilization"])] = None
    """The engine's share of a GPU's memory. By default the memory plan chooses it, and leaves room for a trainer."""
    vllm_gpu: str | None = None
    """The servers' GPUs, as CUDA_VISIBLE_DEVICES would list them."""
    served_model_name: str | None = None
    """What requests call the model. By default, --model."""
    enable_lora: bool = False
    """Have vLLM or SGLang take adapters. The embedded engine always does."""
    max_lora_rank: int | None = None
    """The largest adapter that the engine makes room for. By default 64, and under grpo-run --lora-r."""
    enable_sleep_mode: bool = False
    """Let vLLM sleep, as --colocate needs. The embedded engine always can."""
    vllm_args: Suppress[tuple[str, ...]] = ()
    """The flags that are not ours."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "max_model_len", low=2)
        in_range(self, "tensor_parallel_size", low=1)
        in_range(self, "max_lora_rank", low=1, high=512)
        in_range(self, "gpu_memory_utilization", low=0, high=1, above=True)

    def dtype_on(self, device_type: str, has_bfloat16: bool = True) -> str:
        if self.dtype != "auto":
            return "float16" if self.dtype == "half" else self.dtype
        return "float32" if device_type == "cpu" else "bfloat16" if has_bfloat16 else "float16"


@dataclass(frozen=True, kw_only=True)
class QueueOptions(Options):
    state_dir: Path | None = None
    """Where the queue is stored. By default grpo_api_state/PORT, and under grpo-run queue/ in the run directory."""
    max_queued_groups: int = 20_000
    """Past this many, a post is answered with 503."""
    replay_fraction: float = 0.0
    """The share of each batch that is taken from groups already trained on. 0 turns replay off."""
    replay_priority: Literal["advantage", "reward"] = "advantage"
    """What makes a group likely to be replayed."""
    replay_capacity: int = 1000
    """How many groups are kept for replay."""
    replay_max_age: int = 16
    """For how many steps after it was trained on a group may be replayed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "max_queued_groups", "replay_capacity", "replay_max_age", low=1)
        in_range(self, "replay_fraction", low=0, high=0.9)
