"""The trainer's groups of flags."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from tyro.conf import DisallowNone

from grpo_trainer.config.checks import flag, in_range, is_url, layer_indices, require
from grpo_trainer.config.options import Options
from grpo_trainer.errors import UserError
from grpo_trainer.wire import limits

NEWEST = "newest"
"""What --resume means alone."""
AlgorithmName = Literal["grpo", "sft", "distill", "ppo"]
BridgeMode = Literal["shared_vllm", "lora_only", "lora_restart", "none"]
OpenSwitch = DisallowNone[bool | None]
"""--FLAG turns it on and --no-FLAG off. With neither it is None, and is chosen for the hardware."""
FULL_LR = 1e-5
LORA_LR = 3e-5
_CRITIC_FLAGS = ("critic_lr", "critic_warmup_steps", "gae_lambda", "gae_gamma", "value_clip")


@dataclass(frozen=True, kw_only=True)
class BridgeOptions(Options):
    """How new weights reach the servers."""

    weight_bridge_mode: BridgeMode = "none"
    """Whether the whole model is updated in place, an adapter is swapped, or a server is restarted. These are
    shared_vllm, lora_only and none, which starts a server of the trainer's own. lora_restart is lora_only."""
    single_copy: OpenSwitch = None
    """Use the server's own tensors, or fail: train them in place, or with LoRA, as the frozen base. By default they
    are used wherever they can be. With LoRA, --no-single-copy loads a base of the trainer's own."""
    use_shared_memory: bool = False
    """With shared_vllm: keep a second copy, and broadcast it."""
    colocate: OpenSwitch = None
    """With shared_vllm: keep a second copy on the server's GPU, and have the server sleep during each step. By
    default grpo-run does so where nothing else fits."""
    sync_every: int = 1
    """Steps between published versions."""
    vllm_restart_interval: int | None = None
    """Steps between restarts: Atropos's name for --sync-every."""
    sync_bucket_mb: float = 64.0
    """How much of the model is copied at a time."""
    sync_timeout: float = 60.0
    """How many seconds either side waits for a bucket, and a server may leave heartbeats unanswered."""
    sparse_sync: bool = False
    """With a broadcast: send only the weights that changed, which in 16 bits are few. For slow links."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "sync_every", "vllm_restart_interval", low=1)
        in_range(self, "sync_bucket_mb", low=0.01, high=16_384)
        in_range(self, "sync_timeout", low=1, high=86_400)

        require(
            self.sync_every in (1, self.steps_per_publish),
            "--vllm-restart-interval and --sync-every mean the same, and differ",
            "give one of them",
            code="flags_conflict",
        )
        chosen = [name for name in ("single_copy", "use_shared_memory", "colocate") if getattr(self, name)]
        require(
            len(chosen) <= 1,
            f"{' and '.join(map(flag, chosen))} are different bridges",
            "give one of them",
            code="flags_conflict",
        )
        if chosen and not (self.weight_bridge_mode == "shared_vllm" or (self.single_copy and self.uses_lora)):
            modes = "shared_vllm or lora_only" if self.single_copy else "shared_vllm"
            raise UserError(
                f"{flag(chosen[0])} is not for '{self.weight_bridge_mode}'",
                f"pass --weight-bridge-mode {modes}",
                code="flags_conflict",
            )
        require(
            not self.sparse_sync
            or (self.weight_bridge_mode == "shared_vllm" and not (self.single_copy or self.colocate)),
            "--sparse-sync is for a broadcast",
            "pass --weight-bridge-mode shared_vllm --use-shared-memory",
            code="flags_conflict",
        )

    @property
    def uses_lora(self) -> bool:
        return self.weight_bridge_mode in ("lora_only", "lora_restart")

    @property
    def may_share_base(self) -> bool:
        """True under LoRA with neither --single-copy nor --no-single-copy: the base is shared if it can be."""
        return self.uses_lora and self.single_copy is None

    @property
    def names_a_bridge(self) -> bool:
        """True if a flag says how shared_vllm moves the weights, which leaves nothing to choose."""
        return bool(self.colocate or self.single_copy or self.use_shared_memory or self.sparse_sync)

    @property
    def steps_per_publish(self) -> int:
        return self.vllm_restart_interval or self.sync_every

    @property
    def bucket_bytes(self) -> int:
        return int(self.sync_bucket_mb * 2**20)


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Options):
    """The adapter, with --weight-bridge-mode lora_only."""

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
        in_range(self, "lora_alpha", low=1)
        in_range(self, "lora_r", low=1, high=512)
        in_range(self, "lora_dropout", low=0, high=0.9)
        if self.lora_layer_indices is not None:
            layer_indices("lora_layer_indices", self.lora_layer_indices)


@dataclass(frozen=True, kw_only=True)
class AlgorithmOptions(Options):
    """What a step learns from its groups."""

    algorithm: AlgorithmName = "grpo"
    """What a step learns from: rewards within a group (grpo), demonstrations (sft), a teacher's log-probs (distill),
    or rewards and a critic (ppo)."""
    teacher: str | None = None
    """With --algorithm distill: a model, an adapter's folder, or the URL of a grpo-serve. It must have the student's
    vocabulary."""
    advantage: str = "group"
    """How rewards become advantages: group (each reward against its group's mean), leave_one_out (against the mean
    of the others), batch (scaled by the whole step's deviation), or FILE.py:FUNCTION."""
    objective: str = "token_grpo"
    """token_grpo (GRPO, averaged over the step's tokens), grpo, dr_grpo, dapo, gspo, cispo, dppo, or
    FILE.py:FUNCTION."""
    clip_eps: float | None = None
    """The probability ratio is clipped to 1 +- this. By default the objective's own: 0.2 for GRPO. For dppo, how
    far a probability may move."""
    clip_eps_high: float | None = None
    """A separate upper bound for the ratio's clip, as in DAPO."""
    dual_clip: float | None = None
    """The largest ratio that counts where the advantage is negative, such as 3."""
    loss_aggregation: Literal["token", "sequence", "constant"] | None = None
    """What the loss is averaged over. By default as the objective has it."""
    advantage_scale: Literal["std", "none"] | None = None
    """Whether advantages are divided by their group's deviation. By default as the objective has it."""
    importance_cap: float | None = None
    """Clip against the trainer's own log-probs, and weigh each token by trainer / sampler, up to this, such as 2."""
    kl_coef: float = 0.0
    """The weight of a KL term to the model that the run began with."""
    entropy_coef: float = 0.0
    """The weight of an entropy bonus."""
    mask_truncated: bool = False
    """Do not train on answers that were cut off."""
    updates_per_batch: int = 1
    """How many optimizer steps to make on each batch."""
    critic_lr: float = 0.3
    """With ppo: the value head's rate, as the share of the way to a batch's best fit that an update goes. It is
    constant, whatever the --lr-schedule."""
    critic_warmup_steps: int = 0
    """With ppo: steps at the start in which only the critic learns. The policy's schedule begins after them."""
    gae_lambda: float = 1.0
    """With ppo: GAE's lambda, for each sampled token. Below 1, advantages rely more on the critic's values."""
    gae_gamma: float = 1.0
    """With ppo: the discount of a reward, for each sampled token before it."""
    value_clip: float = 0.2
    """With ppo: how far the updates on one batch may move a value before its loss is clipped, in units of reward."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "clip_eps", "clip_eps_high", low=0, above=True)
        in_range(self, "dual_clip", low=1, above=True)
        in_range(self, "importance_cap", "updates_per_batch", low=1)
        in_range(self, "kl_coef", "entropy_coef", low=0)
        self._check_teacher()
        in_range(self, "critic_lr", low=0, high=1, above=True)
        in_range(self, "value_clip", low=0, above=True)
        in_range(self, "critic_warmup_steps", low=0)
        in_range(self, "gae_lambda", "gae_gamma", low=0, high=1)
        for name in ("advantage",) if self.has_critic else _CRITIC_FLAGS:
            require(
                getattr(self, name) == getattr(AlgorithmOptions, name),
                f"{flag(name)} would have no effect under --algorithm {self.algorithm}",
                "leave it out, as the critic gives the advantages" if self.has_critic else "it is for --algorithm ppo",
                code="flags_conflict",
            )

    @property
    def has_critic(self) -> bool:
        return self.algorithm == "ppo"

    @property
    def compares_within_groups(self) -> bool:
        """True if a group of one can have no advantage."""
        return self.algorithm == "grpo" and self.advantage in ("group", "leave_one_out")

    @property
    def teacher_model(self) -> str | None:
        """--teacher, unless that is a URL."""
        return None if "://" in (self.teacher or "") else self.teacher

    def _check_teacher(self) -> None:
        if self.algorithm != "distill":
            remedy = "pass that, or leave it out"
            return require(self.teacher is None, "--teacher is for --algorithm distill", remedy, code="flags_conflict")
        if not self.teacher:
            raise UserError("--algorithm distill needs --teacher", "give a model or a URL", code="flag_missing")
        if not self.teacher_model or re.fullmatch(r"[\w.-]+:\d+/?", self.teacher):
            is_url("teacher", self.teacher)
        for name in ("advantage", "advantage_scale"):
            cause = f"{flag(name)} would have no effect, as --algorithm distill takes its advantages from the teacher"
            require(
                getattr(self, name) == getattr(AlgorithmOptions, name), cause, "leave it out", code="flags_conflict"
            )


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Options):
    """The optimizer."""

    optimizer: Literal["adamw", "adamw_8bit", "adafactor"] = "adamw"
    """Their state takes 8, 2 and almost 0 bytes a parameter."""
    lr: float | None = None
    """The peak rate: by default 1e-5, and with LoRA 3e-5."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How it falls after the warm-up."""
    warmup_steps: int = 0
    """Steps over which it rises."""
    weight_decay: float = 0.0
    """Decoupled, and on every trained parameter."""
    adam_beta1: float = 0.9
    """AdamW's decay rate for the mean of the gradient."""
    adam_beta2: float = 0.999
    """AdamW's decay rate for the mean of the gradient's square."""
    adam_epsilon: float = 1e-8
    """What AdamW adds to the root of that mean, before it divides by it."""
    max_grad_norm: float = 1.0
    """The gradient's norm is clipped to this."""
    update_precision: Literal["float32", "stochastic"] = "float32"
    """For 16-bit weights: keep float32 master weights, or save their 4 bytes a parameter by rounding stochastically."""
    offload_optimizer: bool = False
    """Keep master weights and optimizer state on the CPU, and the gradients too unless the GPU has room for them."""
    adafactor_scale_parameter: bool = False
    """Multiply Adafactor's rate by each tensor's root mean square."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "lr", "weight_decay", low=0, high=1)
        in_range(self, "warmup_steps", low=0)
        in_range(self, "max_grad_norm", "adam_epsilon", low=0, above=True)
        in_range(self, "adam_beta1", "adam_beta2", low=0, high=0.999999)
        for name in ("adam_beta1", "adam_beta2", "adam_epsilon") if self.optimizer == "adafactor" else ():
            unchanged = getattr(self, name) == getattr(OptimizerOptions, name)
            require(unchanged, f"Adafactor has no {flag(name)}", "leave it out, or use AdamW", code="flags_conflict")
        require(
            self.optimizer != "adamw_8bit" or find_spec("bitsandbytes") is not None,
            "--optimizer adamw_8bit needs bitsandbytes",
            "run pip install bitsandbytes",
            code="not_installed",
        )

    @property
    def peak_lr(self) -> float:
        return FULL_LR if self.lr is None else self.lr


@dataclass(frozen=True, kw_only=True)
class RecordOptions(Options):
    """Checkpoints, evaluation and logging."""

    save_path: Path = Path("trained_model_checkpoints")
    """The run directory."""
    checkpoint_interval: int = 0
    """Steps between checkpoints; 0 is every half hour. The last step is always saved, as is a stopped run."""
    keep_checkpoints: int = 3
    """How many of the newest to keep, beside the best. 0 keeps all."""
    resume: str | None = None
    """Go on from this checkpoint, or without a value from the newest in --save-path, if there is one."""
    eval_interval: int = 0
    """Steps between evaluations, beside those before and after training. The best of them is saved."""
    report_to: tuple[Literal["wandb", "tensorboard", "mlflow"], ...] = ()
    """Where to copy the metrics. Each needs its library."""
    use_wandb: bool = False
    """As --report-to wandb, but a missing library is only a warning."""
    wandb_project: str | None = None
    """The W&B project."""
    wandb_group: str | None = None
    """The W&B group."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "checkpoint_interval", "keep_checkpoints", "eval_interval", low=0)
        for name in self.report_to:
            cause = f"--report-to {name} needs that library"
            require(find_spec(name) is not None, cause, f"run pip install {name}", code="not_installed")

    @property
    def sink_names(self) -> list[str]:
        return list(dict.fromkeys([*self.report_to, *["wandb"] * self.use_wandb]))


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    training_steps: int = 10
    """How many batches to learn from."""
    batch_size: int = 2
    """A step takes batch-size x gradient-accumulation-steps episodes."""
    gradient_accumulation_steps: int = 32
    """Multiplies --batch-size, to give the episodes of a step."""
    seq_len: int = 2048
    """The longest sequence."""
    micro_batch_tokens: int | None = None
    """The most tokens in one pass; a longer sequence goes alone. It does not change the gradient. By default
    batch-size x seq-len, or as many as fit."""
    max_staleness: int = 1
    """How many published versions old a group may be. 0 is strictly on-policy."""
    overlap: bool = True
    """At --max-staleness 0, let a trainer with GPUs of its own begin on the finished groups while the others are
    still sampled."""
    trainer_procs: int | None = None
    """How many ranks share the model, under FSDP. By default one for each of the trainer's GPUs."""
    stall_timeout: float = 3600.0
    """How many seconds to wait for another role, or for the next step, before taking it for a hang."""
    gradient_checkpointing: OpenSwitch = None
    """Keep only each layer's input, and compute the layer again in the backward pass. By default only where the
    memory is needed."""
    train_layer_indices: str | None = None
    """The layers to train, such as 0-3,28. All else is then frozen, the embedding and the head too."""
    train_vision_tower: bool = False
    """Train the vision tower and its projector too. They are frozen by default."""
    bridge: BridgeOptions = BridgeOptions()
    lora: LoraOptions = LoraOptions()
    learning: AlgorithmOptions = AlgorithmOptions()
    optimization: OptimizerOptions = OptimizerOptions()
    records: RecordOptions = RecordOptions()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimization.lr is None:  # Settled here, so that a stored config holds the rate that its run had.
            lr = LORA_LR if self.uses_lora else FULL_LR
            object.__setattr__(self, "optimization", self.optimization.with_flags(lr=lr))
        in_range(self, "training_steps", "batch_size", "gradient_accumulation_steps", "micro_batch_tokens", low=1)
        in_range(self, "seq_len", low=2, high=limits.TOKENS_A_SEQUENCE)
        in_range(self, "stall_timeout", low=1)
        in_range(self, "trainer_procs", low=1, high=1024)
        require(
            self.episodes_per_step <= limits.SEQUENCES_A_STEP,
            f"A step holds at most {limits.SEQUENCES_A_STEP} episodes",
            "lower --gradient-accumulation-steps",
            code="over_limit",
        )
        in_range(self, "max_staleness", low=0)
        require(
            not (self.train_vision_tower and self.uses_lora),
            "--train-vision-tower is for full training, as an adapter changes only the language model",
            "leave it out, or pass --weight-bridge-mode shared_vllm",
            code="flags_conflict",
        )
        if self.train_layer_indices is not None:
            layer_indices("train_layer_indices", self.train_layer_indices)
            require(
                not self.uses_lora,
                "--train-layer-indices is for full training",
                "give --lora-layer-indices",
                code="flags_conflict",
            )

    @property
    def uses_lora(self) -> bool:
        return self.bridge.uses_lora

    @property
    def has_servers(self) -> bool:
        """False under SFT, unless a server is to answer the held-out problems."""
        return True

    @property
    def is_supervised(self) -> bool:
        return self.learning.algorithm == "sft"

    @property
    def episodes_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def token_budget(self) -> int:
        """The most tokens in a micro-batch."""
        return self.micro_batch_tokens or self.batch_size * self.seq_len
