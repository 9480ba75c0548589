"""The plan of a whole run: how a GPU is divided between the server and the trainer, or taken in turns."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from grpo_trainer.config.roles import RunConfig
from grpo_trainer.model.plan import needs
from grpo_trainer.model.plan.facts import Gpu, ModelShape
from grpo_trainer.model.plan.needs import CONTEXT_BYTES, PROCESS_BYTES, Trainer, with_allowances
from grpo_trainer.model.plan.trainer import TrainerPlan, disk_bytes, fit_trainer

OWN_GPU_SHARE = 0.8
"""What a server takes of a GPU that no trainer is on, or that it has in turns. The rest is for weight updates."""
LARGEST_SHARE = 0.9
SHARE_STEP = 0.001
AMPLE_GROUPS = 4
"""The trainer gives up speed until the cache holds this many groups, since a starved server costs more time."""
FEW_SEQUENCES = 64
"""vLLM's --max-num-seqs where nothing else fits. Its sampler keeps several copies of each sequence's logits."""


@dataclass(frozen=True)
class Placement:
    """Where the roles are. Every GPU is taken to be like the smallest."""

    gpu: Gpu | None
    engine: str
    ranks: int = 1
    together: bool = True
    """True if the trainer is on a server's GPU."""
    workers_a_gpu: int = 1


@dataclass(frozen=True)
class Plan:
    """The memory that a run takes, and the settings that were chosen for it."""

    placement: Placement
    fits: bool
    """Whether it fits the GPU. The host and the disk do not count."""
    colocate: bool
    share: float | None
    """The server's, on the GPU that is fullest. None on a CPU."""
    least_share: float | None
    """The share that holds a cache for one group."""
    server_bytes: int
    weight_bytes: int
    cache_tokens: int
    trainer: TrainerPlan
    shares_weights: bool
    host_bytes: int
    disk_bytes: int
    max_num_seqs: int | None = None
    """For vLLM, if the plan has had to choose it."""

    @property
    def flags(self) -> dict[str, Any]:
        """The value of every flag that a plan may choose, whether it was chosen or given."""
        share = {} if self.share is None else {"gpu_memory_utilization": self.share}
        sequences = {"max_num_seqs": self.max_num_seqs} if self.max_num_seqs else {}
        return {**share, **sequences, **self.trainer.flags, "colocate": self.colocate}

    def applied_to(self, config: RunConfig) -> RunConfig:
        """The config with the plan's choices. One of them is a flag of vLLM's."""
        flags = self.flags
        return _with_sequences(config, flags.pop("max_num_seqs", None)).with_flags(**flags)


def plan_run(config: RunConfig, shape: ModelShape, placement: Placement) -> Plan:
    """A smaller batch slows every rollout, so it is the last thing that is tried."""
    shape = shape.loaded(config.load_in_4bit)
    if not config.has_servers:
        return _Planner(config, shape, placement).plan_without_servers()
    plan = _together_or_in_turns(config, shape, placement)
    if not plan.fits and placement.engine == "vllm" and not _given_sequences(config):
        narrow = _together_or_in_turns(_with_sequences(config, FEW_SEQUENCES), shape, placement)
        return replace(narrow, max_num_seqs=FEW_SEQUENCES) if narrow.fits else plan
    return plan


def _given_sequences(config: RunConfig) -> int | None:
    given = re.findall(r"--max[-_]num[-_]seqs[= ](\d{1,9})\b", " ".join(config.serving.vllm_args))
    return int(given[-1]) if given else None


def _with_sequences(config: RunConfig, count: int | None) -> RunConfig:
    return config.with_flags(vllm_args=(f"--max-num-seqs={count}", *config.serving.vllm_args)) if count else config


def _together_or_in_turns(config: RunConfig, shape: ModelShape, placement: Placement) -> Plan:
    """Colocation moves the trainer's state at every step, so it is chosen only where the two do not fit at once."""
    plan = _Planner(config, shape, placement).plan()
    left_open = (
        config.bridge.colocate is None
        and config.bridge.weight_bridge_mode == "shared_vllm"
        and not config.bridge.names_a_bridge
    )
    one_gpu = placement.together and placement.ranks == config.num_servers == config.serving.tensor_parallel_size == 1
    if not plan.fits and left_open and one_gpu and placement.engine != "sglang":
        in_turns = _Planner(config.with_flags(colocate=True), shape, placement).plan()
        return in_turns if in_turns.fits else plan
    return plan


def will_share(config: RunConfig, shape: ModelShape, placement: Placement) -> bool:
    """Whether the trainer will find that it can use the server's tensors."""
    if not config.has_servers:
        return False
    if config.bridge.single_copy:
        return True
    if shape.quantised_bits or (shape.in_four_bits and config.serving.tensor_parallel_size > 1):
        return False
    if config.uses_lora:
        wanted = config.bridge.single_copy is None and placement.ranks == config.serving.tensor_parallel_size
    else:
        wanted = config.bridge.weight_bridge_mode == "shared_vllm" and not config.bridge.names_a_bridge
        wanted &= placement.ranks == config.serving.tensor_parallel_size == 1
    quantised = any(each.startswith(("--quantization", "-q")) for each in config.serving.vllm_args)
    plain = not (quantised or shape.rearranged_by_vllm or config.serving.enable_sleep_mode)
    able = placement.engine == "transformers" or (placement.engine == "vllm" and plain)
    return wanted and able and placement.together and config.num_servers == 1


class _Planner:
    def __init__(self, config: RunConfig, shape: ModelShape, placement: Placement) -> None:
        self._config, self._shape, self._placement = config, shape, placement
        self._width = width = 4 if config.serving.dtype_on("cuda" if placement.gpu else "cpu") == "float32" else 2
        self._trainer = Trainer(shape, config, width, placement.ranks, will_share(config, shape, placement))
        self._weights = shape.weight_bytes(width) // config.serving.tensor_parallel_size
        self._token_bytes = needs.cache_bytes_a_token(shape, width, config.serving.tensor_parallel_size)
        self._least_tokens = max(config.group_size * config.seq_len, config.serving.max_model_len or 0)
        in_flight = (config.max_staleness + 1) * config.bridge.steps_per_publish * config.episodes_per_step
        self._useful_tokens = max(in_flight * config.seq_len, self._least_tokens)

    def plan(self) -> Plan:
        return self._on_gpu(self._placement.gpu) if self._placement.gpu else self._on_cpu()

    def plan_without_servers(self) -> Plan:
        gpu = self._placement.gpu
        trainer = fit_trainer(self._trainer, gpu.free if gpu else math.inf, on_gpu=gpu is not None)
        host = (self._trainer.offloaded() if gpu else trainer.needed) * self._placement.ranks
        plan = self._finished(not gpu or trainer.needed <= gpu.free, None, None, 0, 0, trainer, host)
        return replace(plan, colocate=False)

    def _on_cpu(self) -> Plan:
        """The trainer fits itself to the host's memory once the server is up."""
        trainer = fit_trainer(self._trainer, math.inf, on_gpu=False)
        server = self._weights + self._least_tokens * self._token_bytes
        host = server * self._workers + trainer.needed * self._placement.ranks
        return self._finished(True, None, None, server, self._least_tokens, trainer, host)

    def _on_gpu(self, gpu: Gpu) -> Plan:
        config, placement = self._config, self._placement
        fixed, outside = self._fixed(gpu), CONTEXT_BYTES + self._receive_buffer()
        at_once = placement.together and not config.bridge.colocate

        def share_for(tokens: int) -> float:
            return round(math.ceil((fixed + tokens * self._token_bytes) / gpu.total / SHARE_STEP) * SHARE_STEP, 3)

        def largest_share(beside: int) -> float:
            room = (gpu.free - beside) / placement.workers_a_gpu - outside
            return round(min(math.floor(room / gpu.total / SHARE_STEP) * SHARE_STEP, LARGEST_SHARE), 3)

        def room_beside(share: float) -> float:
            return gpu.free - placement.workers_a_gpu * (share * gpu.total + outside)

        least, given = share_for(self._least_tokens), config.serving.gpu_memory_utilization
        if at_once:
            ample = share_for(min(AMPLE_GROUPS * self._least_tokens, self._useful_tokens))
            trainer = fit_trainer(self._trainer, room_beside(given or ample))
            wanted = min(largest_share(trainer.needed), share_for(self._useful_tokens))
            # A run that does not fit still starts, and may do so with a smaller cache if its answers are short.
            one_sequence = share_for(max(config.seq_len, config.serving.max_model_len or 0))
            share = given or min(max(wanted, one_sequence), LARGEST_SHARE)
            fits = trainer.needed <= room_beside(share)
        else:
            # A sleeping server keeps its context and its graphs, and a parked trainer its context.
            asleep = placement.workers_a_gpu * (CONTEXT_BYTES + needs.GRAPH_BYTES) if config.bridge.colocate else 0
            trainer = fit_trainer(self._trainer, gpu.free - asleep)
            most = largest_share(CONTEXT_BYTES if config.bridge.colocate else 0)
            share = given or min(max(min(OWN_GPU_SHARE, most), least), LARGEST_SHARE)
            fits = trainer.needed + asleep <= gpu.free and room_beside(share) >= CONTEXT_BYTES * bool(
                config.bridge.colocate
            )
            if config.bridge.colocate:  # During a sync, the server's weights are awake beside the trainer's state.
                fits &= with_allowances(self._trainer.resting()) + self._weights + asleep + outside <= gpu.free

        tokens = max(int((share * gpu.total - fixed) / self._token_bytes), 0)
        parked = sum(self._trainer.resting().values()) if config.bridge.colocate else 0
        host = (self._trainer.offloaded() + parked) * placement.ranks
        server = int(share * gpu.total) + outside
        return self._finished(fits and tokens >= self._least_tokens, share, least, server, tokens, trainer, host)

    def _fixed(self, gpu: Gpu) -> int:
        """What a worker's share holds beside the cache."""
        config, engine = self._config, self._placement.engine
        size = self._weights + needs.server_workspace(
            self._shape, self._width, gpu.total, engine, _given_sequences(config)
        )
        if config.uses_lora or config.serving.enable_lora:
            rank = config.serving.max_lora_rank or (
                config.lora.lora_r if config.uses_lora else needs.DEFAULT_MAX_LORA_RANK
            )
            size += needs.adapter_slots(self._shape, self._width, rank, max(config.max_staleness + 2, 3))
        return size

    def _receive_buffer(self) -> int:
        copies = self._config.bridge.weight_bridge_mode == "shared_vllm" and not self._trainer.shares_weights
        return needs.receive_buffer(self._shape, self._width, self._config) if copies else 0

    @property
    def _workers(self) -> int:
        return self._config.has_servers * self._config.num_servers * self._config.serving.tensor_parallel_size

    def _finished(
        self,
        fits: bool,
        share: float | None,
        least_share: float | None,
        server: int,
        cache_tokens: int,
        trainer: TrainerPlan,
        host: int,
    ) -> Plan:
        config = self._config
        last_sent = self._shape.weight_bytes(self._width) if config.bridge.sparse_sync else 0
        return Plan(
            placement=self._placement,
            fits=fits,
            colocate=bool(config.bridge.colocate),
            share=share,
            least_share=least_share,
            server_bytes=server,
            weight_bytes=self._weights,
            cache_tokens=cache_tokens,
            trainer=trainer,
            shares_weights=self._trainer.shares_weights,
            host_bytes=host + last_sent + PROCESS_BYTES * (self._workers + self._placement.ranks),
            disk_bytes=disk_bytes(self._trainer, 10**9 if config.epochs else config.training_steps),
        )
