"""The flags that follow from an adapter as --model."""

from grpo_trainer.base.adapter_files import merge_first, read_adapter
from grpo_trainer.config.checks import flag
from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.errors import UserError


def adapter_flags(folder: str) -> list[str]:
    """The flags that go on training this adapter. They stand before the user's, as a config file's do."""
    adapter = read_adapter(folder)
    shape = [f"--lora-r={adapter.rank}", f"--lora-alpha={_whole(adapter.alpha)}"]
    return ["--lora-target-modules", *adapter.kinds, *shape, "--weight-bridge-mode=lora_only"]


def require_same_adapter(config: TrainingOptions, folder: str) -> None:
    """Refuse flags that ask for another adapter than this one, or for none."""
    if not config.uses_lora:
        mode = f"--weight-bridge-mode is {config.bridge.weight_bridge_mode}"
        raise merge_first(folder, mode, "is an adapter, which only lora_only goes on training")
    adapter, given = read_adapter(folder), config.lora
    kinds = sorted({kind for listed in given.lora_target_modules for kind in listed.split(",")})
    for name, value, own in (
        ("lora_r", given.lora_r, adapter.rank),
        ("lora_alpha", given.lora_alpha, _whole(adapter.alpha)),
        ("lora_target_modules", " ".join(kinds), " ".join(adapter.kinds)),
        ("lora_layer_indices", given.lora_layer_indices, None),
    ):
        if value != own:
            raise UserError(
                f"{flag(name)} is {value}, and the adapter {folder} has {own or 'layers of its own'}",
                "leave the flag out, or for a new adapter, start from the model that grpo-merge makes of this one",
                code="flags_conflict",
            )


def _whole(alpha: float) -> int:
    """The flag takes whole numbers. The model is scaled by the adapter's own file."""
    return max(round(alpha), 1)
