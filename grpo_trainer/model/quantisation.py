"""How a model is quantised, from its config.json and the flags. It needs no torch."""

import json
import re
from importlib import metadata
from typing import Any

from grpo_trainer.base.model_files import base_of, require_model
from grpo_trainer.errors import Unsupported, UserError

BLOCK_SIZE = 64
"""So many 4-bit values share one float32 scale."""
FOUR_BIT_BYTES = 1 / 2 + 4 / BLOCK_SIZE
"""What one value takes, with its part of the scale."""
DEQUANTISED_METHODS = ("fp8", "mxfp4")
"""Their layers have no backward pass, so a LoRA trainer holds their values in the server's dtype."""
OLDEST_BITSANDBYTES = (0, 50)


def stored_quantisation(model_name: str) -> dict[str, Any]:
    """The `quantization_config` of a checkpoint, always with its `quant_method`. It is empty for a plain one."""
    settings = text_settings(model_name)["quantization_config"]
    return {"quant_method": "bitsandbytes", **settings} if settings else {}


def text_settings(model_name: str) -> dict[str, Any]:
    """The model's config.json. For a wrapper, the settings of its language model replace its own."""
    path = require_model(base_of(model_name)) / "config.json"
    try:
        config = json.loads(path.read_bytes())
        text = config.get("text_config") or {}
        quantisation = config.get("quantization_config") or text.get("quantization_config") or {}
        return {**config, **text, "quantization_config": {**quantisation}}
    except (OSError, ValueError, AttributeError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {path} ({error})", "give a whole model", code="model_unloadable") from None


def four_bit_kind(settings: dict[str, Any], load_in_4bit: bool = False) -> str | None:
    """nf4 or fp4, if a model with this `quantization_config` is held in bitsandbytes' 4 bits."""
    if settings.get("load_in_4bit"):
        return str(settings.get("bnb_4bit_quant_type", "fp4"))
    if settings and load_in_4bit:
        raise UserError(
            f"The model is quantised already ({settings.get('quant_method')}), so it cannot be loaded in 4 bits",
            "leave out --load-in-4bit, or give its 16-bit checkpoint",
            code="model_quantised",
        )
    return "nf4" if load_in_4bit else None


def require_unquantised(model_name: str) -> None:
    """For full training: refuse a checkpoint that can only be an adapter's base."""
    settings = stored_quantisation(model_name)
    method = four_bit_kind(settings) or settings.get("quant_method")
    if method in ("nf4", "fp4", *DEQUANTISED_METHODS) and not settings.get("dequantize"):
        raise Unsupported(
            f"'{model_name}' is quantised ({method}), so its linear layers would never change",
            "use --weight-bridge-mode lora_only, or train its 16-bit checkpoint",
            code="model_quantised",
        )


def installed_release(distribution: str) -> tuple[int, ...]:
    """The numbers of its version; none if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(distribution))[:3]))
    except metadata.PackageNotFoundError:
        return ()


def require_bitsandbytes() -> None:
    """Refuse a 4-bit model without that library, or with an older release than we have tested."""
    if installed_release("bitsandbytes") < OLDEST_BITSANDBYTES:
        wanted = "bitsandbytes>={}.{}".format(*OLDEST_BITSANDBYTES)
        raise UserError(f"A 4-bit model needs {wanted}", f"run pip install '{wanted}'", code="not_installed")


def experts_refusal(model_name: str) -> Unsupported:
    """transformers holds experts as stacks, for which bitsandbytes has no layer, and they are most of such a model."""
    return Unsupported(
        f"The experts of '{model_name}' cannot be held in 4 bits",
        "train its 16-bit checkpoint, without --load-in-4bit",
        code="four_bit_unsupported",
    )
