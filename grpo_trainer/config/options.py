"""Groups of flags. A role's config inherits its groups, and grpo-run's inherits them all.

Every `__post_init__` calls the next, so that a config runs the checks of all its groups.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Suppress, arg

from grpo_trainer.config.checks import flag, in_range, layer_indices, require
from grpo_trainer.errors import UserError
from grpo_trainer.wire.generation import MIN_TEMPERATURE


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    model_name: Annotated[str, arg(aliases=["--model"])]
    """A Hugging Face model name, or a folder."""


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """auto takes vLLM where it is installed, and else the embedded transformers engine."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is float32 on a CPU and bfloat16 on a GPU."""
    max_model_len: int | None = None
    """The longest prompt plus answer. By default the model's own length, or as much as fits vLLM's cache."""
    tensor_parallel_size: int = 1
    """How many vLLM workers split the model."""
    gpu_memory_utilization: Annotated[float | None, arg(aliases=["--vllm-gpu-memory-utilization"])] = None
    """vLLM's share of a GPU's memory. Beside a trainer that starts it, or under grpo-run, it defaults to 0.35."""
    vllm_gpu: str | None = None
    """The server's GPUs, as CUDA_VISIBLE_DEVICES would list them."""
    served_model_name: str | None = None
    """What requests call the model. By default, --model."""
    enable_lora: bool = False
    """Have vLLM take adapters. The embedded engine always does."""
    max_lora_rank: int | None = None
    """The largest adapter that vLLM makes room for. By default 64, and under grpo-run --lora-r."""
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

    def dtype_on(self, device_type: str) -> str:
        if self.dtype != "auto":
            return self.dtype
        return "float32" if device_type == "cpu" else "bfloat16"


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    env: str = "arithmetic"
    """A built-in environment, or FILE.py:CLASS."""
    group_size: int = 8
    """Answers sampled for each prompt."""
    max_new_tokens: int = 256
    """The longest answer."""
    temperature: float = 1.0
    """It travels with each group, so that the trainer applies it too."""
    top_p: float = 1.0
    """Below 1, it biases the ratio between trainer and sampler."""
    seed: int | None = None
    """Fixes the prompts and the sampling seeds. By default they differ from run to run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "group_size", low=2, high=1024)
        in_range(self, "max_new_tokens", low=1)
        in_range(self, "temperature", low=MIN_TEMPERATURE)
        in_range(self, "top_p", low=0, high=1, above=True)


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


BridgeMode = Literal["shared_vllm", "lora_only", "lora_restart", "none"]


@dataclass(frozen=True, kw_only=True)
class BridgeOptions(Options):
    weight_bridge_mode: BridgeMode = "none"
    """How new weights reach the server: shared_vllm updates them in place, lora_only swaps an adapter, and none
    restarts a server of the trainer's own. lora_restart is lora_only."""
    single_copy: bool = False
    """Use the server's own tensors: train them in place, or with LoRA, as the frozen base."""
    use_shared_memory: bool = False
    """With shared_vllm: keep a second copy, and broadcast it."""
    colocate: bool = False
    """With shared_vllm: keep a second copy on the server's GPU, and have the server sleep during each step."""
    sync_every: int = 1
    """Steps between published versions."""
    vllm_restart_interval: int | None = None
    """Steps between restarts: Atropos's name for --sync-every."""
    sync_bucket_mb: float = 64.0
    """How much of the model is copied at a time."""
    sync_timeout: float = 60.0
    """How many seconds either side waits for a bucket."""
    lora_r: int = 16
    """The adapter's rank."""
    lora_alpha: int = 32
    """The adapter is scaled by alpha / rank."""
    lora_dropout: float = 0.0
    """Only the trainer applies it, so it adds noise to the ratio."""
    lora_target_modules: tuple[str, ...] = ()
    """The linear layers to adapt, such as q_proj v_proj. By default all but the output head."""
    lora_layer_indices: str | None = None
    """The layers to adapt, such as 0-3,28. By default all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "sync_every", "vllm_restart_interval", "lora_alpha", low=1)
        in_range(self, "lora_r", low=1, high=512)
        in_range(self, "lora_dropout", low=0, high=0.9)
        in_range(self, "sync_bucket_mb", low=0.01, high=16_384)
        in_range(self, "sync_timeout", low=1, high=86_400)
        if self.lora_layer_indices is not None:
            layer_indices("lora_layer_indices", self.lora_layer_indices)
        require(
            self.sync_every in (1, self.steps_per_publish),
            "--vllm-restart-interval and --sync-every mean the same, and differ; give one of them.",
        )
        chosen = [name for name in ("single_copy", "use_shared_memory", "colocate") if getattr(self, name)]
        require(len(chosen) <= 1, f"{' and '.join(map(flag, chosen))} are different bridges; give one of them.")
        if chosen and not (self.weight_bridge_mode == "shared_vllm" or (self.single_copy and self.uses_lora)):
            modes = "shared_vllm or lora_only" if self.single_copy else "shared_vllm"
            raise UserError(
                f"{flag(chosen[0])} is not for '{self.weight_bridge_mode}'; pass --weight-bridge-mode {modes}."
            )

    @property
    def uses_lora(self) -> bool:
        return self.weight_bridge_mode in ("lora_only", "lora_restart")

    @property
    def steps_per_publish(self) -> int:
        return self.vllm_restart_interval or self.sync_every

    @property
    def bucket_bytes(self) -> int:
        return int(self.sync_bucket_mb * 2**20)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(BridgeOptions):
    training_steps: int = 10
    """How many batches to learn from."""
    lr: float = 1e-5
    """AdamW's constant learning rate."""
    batch_size: int = 2
    """A step takes batch-size x gradient-accumulation-steps sequences."""
    gradient_accumulation_steps: int = 32
    """See --batch-size."""
    seq_len: int = 2048
    """The longest sequence. A micro-batch holds at most batch-size x seq-len tokens."""
    clip_eps: float = 0.2
    """The probability ratio is clipped to 1 +- this."""
    max_grad_norm: float = 1.0
    """The gradient's norm is clipped to this."""
    max_staleness: int = 1
    """How many published versions old a group may be. 0 is strictly on-policy."""
    save_path: Path = Path("trained_model_checkpoints")
    """The run directory."""
    checkpoint_interval: int = 0
    """Steps between checkpoints. The last step is always saved; 0 saves no other."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "training_steps", "batch_size", "gradient_accumulation_steps", low=1)
        in_range(self, "seq_len", low=2)
        in_range(self, "lr", "max_staleness", "checkpoint_interval", low=0)
        in_range(self, "clip_eps", "max_grad_norm", low=0, above=True)

    @property
    def sequences_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps
