"""The share of a server that is started by hand, and so does not know its trainer's flags."""

from typing import Any

from grpo_trainer.config.roles import RunConfig, ServeConfig
from grpo_trainer.model.plan.facts import Gpu, ModelShape
from grpo_trainer.model.plan.needs import DEFAULT_MAX_LORA_RANK
from grpo_trainer.model.plan.run import OWN_GPU_SHARE, Placement, plan_run
from grpo_trainer.net.ports import is_loopback


def share_by_hand(config: ServeConfig, engine: str, shape: ModelShape, gpu: Gpu) -> tuple[float, str | None]:
    """The server's share, and the most demanding kind of trainer that it leaves room for, if any.

    A server on several GPUs, or one that other machines can reach, is taken to have its GPUs to itself.
    """
    if config.serving.tensor_parallel_size > 1 or not is_loopback(config.host):
        return OWN_GPU_SHARE, None
    usual = RunConfig.from_flags(
        model_name=config.model_name,
        dtype=config.serving.dtype,
        max_model_len=config.serving.max_model_len,
        seq_len=min(config.serving.max_model_len or RunConfig.seq_len, RunConfig.seq_len),
        enable_lora=config.serving.enable_lora,
        max_lora_rank=config.serving.max_lora_rank or DEFAULT_MAX_LORA_RANK,
        enable_sleep_mode=config.serving.enable_sleep_mode,
        vllm_args=config.serving.vllm_args,
        colocate=False,
    )
    trainers: dict[str, dict[str, Any]] = {
        **({"a colocated trainer": {"colocate": True}} if config.serving.enable_sleep_mode else {}),
        "a trainer with a copy of its own": {"use_shared_memory": True},
        "a trainer that shares the weights": {},
    }
    if shape.loaded(config.load_in_4bit).in_four_bits:  # No other trainer can use it.
        trainers = {}
    trainers["a LoRA trainer"] = {"weight_bridge_mode": "lora_only", "load_in_4bit": config.load_in_4bit}
    for name, flags in trainers.items():
        plan = plan_run(usual.with_flags(**flags), shape, Placement(gpu, engine))
        if plan.fits and plan.share and plan.least_share and not plan.max_num_seqs:
            # Half of the spare room stays free, for a trainer whose flags ask for more than the defaults.
            return plan.share if plan.colocate else round((plan.share + plan.least_share) / 2, 3), name
    return OWN_GPU_SHARE, None
