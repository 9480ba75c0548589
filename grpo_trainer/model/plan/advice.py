"""The smallest change that would make a run fit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any, TypeVar

from grpo_trainer.config.checks import flag
from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.errors import UserError

Options = TypeVar("Options", bound=TrainingOptions)
Change = dict[str, Any]
"""Flags by name. None stands for leaving a flag out."""

SHORTEST_SEQ_LEN = 256
_BRIDGE_FLAGS: Change = {"single_copy": None, "colocate": None, "use_shared_memory": False, "sparse_sync": False}
_LORA: Change = {"weight_bridge_mode": "lora_only", "train_layer_indices": None, **_BRIDGE_FLAGS}


def smallest_change(options: Options, fits: Callable[[Options], bool]) -> str | None:
    """The flags to change, in words. A change that keeps what is learned comes before one that does not."""
    for change in _changes(options):
        with suppress(UserError):  # Such flags do not go together, or need a library that is not installed.
            if fits(options.with_flags(**change)):
                return _in_words(options, change)
    return None


def with_lora(options: Options) -> Options:
    return options.with_flags(**_LORA)


def _changes(options: TrainingOptions) -> Iterator[Change]:
    """Each change alone, and then several together."""
    values = options.flag_values()
    left_to_plan = ("micro_batch_tokens", "gradient_checkpointing", "gpu_memory_utilization", "max_model_len")
    freed: list[Change] = [{name: None} for name in left_to_plan if values.get(name) is not None]
    if options.bridge.weight_bridge_mode == "none":
        freed.append({"weight_bridge_mode": "shared_vllm"})
    elif any(values[name] != value for name, value in _BRIDGE_FLAGS.items()):
        freed.append(_BRIDGE_FLAGS)
    yield from freed
    all_freed = {name: value for change in freed for name, value in change.items()}
    yield all_freed

    costly: list[Change] = [
        {"offload_optimizer": True},
        {"optimizer": "adamw_8bit"},
        {"update_precision": "stochastic"},
        {"optimizer": "adafactor"},
        {"kl_coef": 0.0},
        {"dtype": "auto"} if "dtype" in values else {},
        _LORA,
        {"load_in_4bit": True} if "load_in_4bit" in values else {},
    ]
    costly = [each for each in costly if any(values[name] != value for name, value in each.items())]
    lengths = [options.seq_len >> shift for shift in range(1, 12) if options.seq_len >> shift >= SHORTEST_SEQ_LEN]
    for shorter in [{}, *({"seq_len": each} for each in lengths)]:
        for count in range(3):
            for some in combinations(costly, count):
                change = {name: value for each in (*some, shorter) for name, value in each.items()}
                yield from (change, all_freed | change) if all_freed else (change,)


def _in_words(options: TrainingOptions, change: Change) -> str:
    values = options.flag_values()
    changed = {name: value for name, value in change.items() if values[name] != value}
    given = [flag(name) + ("" if value is True else f" {value}") for name, value in changed.items() if _is_given(value)]
    dropped = [
        flag(f"no_{name}" if values[name] is False else name) for name, value in changed.items() if not _is_given(value)
    ]
    return " and ".join(f"{word} {' '.join(flags)}" for word, flags in (("with", given), ("without", dropped)) if flags)


def _is_given(value: Any) -> bool:
    return value is not None and value is not False
