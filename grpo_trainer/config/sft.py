"""The flags of --algorithm sft, and those that mean nothing under it."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from grpo_trainer.config.checks import flag, in_range
from grpo_trainer.config.options import Options, flat_fields
from grpo_trainer.config.training import AlgorithmOptions
from grpo_trainer.errors import UserError
from grpo_trainer.wire.prompts import PromptFormat

log = logging.getLogger(__name__)

_OF_SFT = ("algorithm", "loss_aggregation", "updates_per_batch")
_OF_TRAINING_ON_SAMPLES = (
    *(field.name for field, _ in flat_fields(AlgorithmOptions) if field.name not in _OF_SFT),
    *("group_size", "weight", "dynamic_sampling", "max_resamples", "prompt_selection", "max_staleness"),
    *("overlap", "temperature", "top_p", "top_k", "env", "env_args", "extra_envs"),
    *("max_queued_groups", "replay_fraction", "replay_priority", "replay_capacity", "replay_max_age"),
)
_OF_SERVERS = (
    *("engine", "max_model_len", "tensor_parallel_size", "gpu_memory_utilization", "vllm_gpu", "served_model_name"),
    *("enable_lora", "max_lora_rank", "enable_sleep_mode", "num_servers", "request_timeout"),
    *("vllm_port", "vllm_urls", "atropos_url", "state_dir"),
    *("single_copy", "use_shared_memory", "colocate", "sparse_sync", "sync_bucket_mb", "sync_timeout"),
    *("sync_every", "vllm_restart_interval"),
    *("max_new_tokens", "max_prompt_tokens", "max_turns", "stop", "tool_timeout", "grader_workers", "grader_timeout"),
    *("reward", "agent", "agent_command", "max_agents"),
)
"""Under SFT these matter only where a server answers the held-out problems."""


@dataclass(frozen=True, kw_only=True)
class DemonstrationOptions(Options):
    """With --algorithm sft, the trainer reads --data itself."""

    system_prompt: str | None = None
    """It goes before every prompt, in place of any other."""
    tools: tuple[str, ...] = ()
    """The tools that a demonstration's prompt offers, unless its row has its own. They are never run."""
    prompt_format: PromptFormat | None = None
    """As for grpo-env, whose prompts will then be those that were trained on."""
    eval_limit: int | None = None
    """Evaluate on only the first so many held-out problems. 0 evaluates on none."""
    epochs: float | None = None
    """In place of --training-steps: how often to go through the demonstrations, rounded down to whole steps."""
    dry_run: bool = False
    """Print a few demonstrations with their trained tokens marked, and train nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "epochs", low=0, above=True)
        in_range(self, "eval_limit", low=0)


def given_flags(config: Options, names: Collection[str]) -> list[str]:
    """The flags, of these fields, that the config has with another value than the default."""
    values = config.flag_values()
    fields = flat_fields(type(config))
    return [flag(field.name) for field, default in fields if field.name in names and values[field.name] != default]


def refuse_flags_of_sampling(config: Options) -> None:
    """For a config of --algorithm sft."""
    if given := given_flags(config, _OF_TRAINING_ON_SAMPLES):
        cause = f"{given[0]} would have no effect under --algorithm sft, which learns from --data and not from samples"
        raise UserError(cause, "leave it out", code="flags_conflict")


def check_flags_for_servers(config: Options, remedy: str) -> None:
    """For a config of --algorithm sft that has no server. `remedy` is the flag that would give it one."""
    if unknown := config.flag_values()["vllm_args"]:
        cause = f"There is no flag {unknown[0].partition('=')[0]}, and SFT starts no vLLM to pass it on to"
        raise UserError(cause, "see --help-all", code="flag_unknown")
    if given := given_flags(config, _OF_SERVERS):
        log.warning("%s will have no effect, as SFT has a server only to evaluate, with %s", ", ".join(given), remedy)
