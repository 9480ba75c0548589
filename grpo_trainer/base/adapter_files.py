"""An adapter's folder as --model: what its files say, and whether an engine can serve it. It needs no torch."""

import logging
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from safetensors import SafetensorError, safe_open

from grpo_trainer.base.model_files import (
    ADAPTER_FILE,
    ADAPTER_SETTINGS_FILE,
    GENERATION_FILE,
    TEMPLATE_FILE,
    adapter_settings,
    base_of,
    end_tokens,
    find_file,
    is_adapter,
    require_model,
)
from grpo_trainer.errors import UserError

log = logging.getLogger(__name__)

FOUR_BIT_FILE = "base_in_4bit.txt"
"""It lies beside an adapter that was trained with --load-in-4bit, which peft's own files do not say."""
LARGEST_RANK = 512
_PLAIN_SETTINGS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "use_rslora"),
    *("init_lora_weights", "eva_config", "inference_mode", "auto_mapping", "ensure_weight_tying", "runtime_config"),
    *("modules_to_save", "trainable_token_indices"),  # These matter only if they match, and then their tensors show it.
}
"""With these a layer still adds scale x B x A. Any other switch, list or table of peft's asks for more than that."""
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class _Lora(msgspec.Struct):
    r: Annotated[int, msgspec.Meta(ge=1)] = 8
    lora_alpha: Annotated[float, msgspec.Meta(gt=0, lt=2**31)] = 8


@dataclass(frozen=True)
class AdapterFiles:
    """A LoRA adapter that an engine can serve."""

    rank: int
    alpha: float
    kinds: tuple[str, ...]
    """Of the layers that it changes, such as q_proj."""


def require_model_or_adapter(model: str) -> None:
    """Fail in seconds on a wrong name, on an adapter whose base is missing, and on one that no engine can serve."""
    if is_adapter(model):
        read_adapter(model)
        require_base(model)
        _warn_of_other_ends(model)
    else:
        require_model(model)


def require_base(adapter: str) -> str:
    """The model that an adapter names as its base."""
    try:
        require_model(base := base_of(adapter))
    except UserError as error:
        if error.code not in ("model_not_found", "hub_unreachable"):
            raise
        raise UserError(
            f"The base of the adapter {adapter} is missing. {error.cause}",
            f"put its name or full path in {ADAPTER_SETTINGS_FILE}, or give it to grpo-merge as --model",
            code=error.code,
        ) from None
    if revision := adapter_settings(adapter).get("revision"):
        log.warning("%s names the revision '%s' of its base, and is put on the default one", adapter, revision)
    return base


def read_adapter(folder: str) -> AdapterFiles:
    """Describe an adapter. Raises unless it is plain LoRA, which is all that an engine applies."""
    settings = adapter_settings(folder)
    if (kind := settings.get("peft_type")) != "LORA":
        raise merge_first(folder, f"it is of the kind {kind}, not LoRA")
    if switch := next((name for name, value in settings.items() if _asks_for_more(name, value)), None):
        raise merge_first(folder, f"it sets {switch}")
    if (init := settings.get("init_lora_weights", True)) not in _INITS_THAT_KEEP_THE_BASE:
        raise merge_first(folder, f"its init_lora_weights, {init}, changes the base")
    if not Path(folder, ADAPTER_FILE).exists() and Path(folder, "adapter_model.bin").exists():
        raise merge_first(folder, "its weights are a pickle")
    try:
        lora = msgspec.convert(settings, _Lora)
        with safe_open(Path(folder, ADAPTER_FILE), "numpy") as file:
            names = list(file.keys())
    except (OSError, SafetensorError, msgspec.ValidationError) as error:
        raise damaged(folder, error) from None
    if lora.r > LARGEST_RANK:
        raise merge_first(folder, f"its rank is over {LARGEST_RANK}")
    if not names:
        raise damaged(folder, "it holds no tensor")
    if whole := next((name for name in names if not lora_layer(name)), None):
        name = whole.removeprefix("base_model.model.")
        raise merge_first(folder, f"beside its LoRA matrices it holds {name}, as one with new embeddings does")
    kinds = {str(lora_layer(name)).rpartition(".")[2] for name in names}
    return AdapterFiles(lora.r, lora.lora_alpha, tuple(sorted(kinds)))


def trained_in_4bit(folder: str) -> bool:
    """True for an adapter that we have saved under --load-in-4bit."""
    return Path(folder, FOUR_BIT_FILE).is_file()


def record_base(folder: Path, load_in_4bit: bool) -> None:
    """Note beside a saved adapter whether its base was loaded in 4 bits."""
    if load_in_4bit:
        (folder / FOUR_BIT_FILE).write_text("The base of this adapter was loaded in NF4, with --load-in-4bit.\n")
    else:
        (folder / FOUR_BIT_FILE).unlink(missing_ok=True)


def copy_own_files(adapter: str, folder: Path) -> None:
    """Into a model that is made from the adapter: its template and generation config, which replace the base's."""
    for path in (Path(adapter, TEMPLATE_FILE), Path(adapter, GENERATION_FILE)):
        if path.is_file():
            shutil.copyfile(path, folder / path.name)


def lora_layer(key: str) -> str | None:
    """The layer that a LoRA matrix of peft's files belongs to; None for any other tensor."""
    if key.endswith((".lora_A.weight", ".lora_B.weight")):
        return key.removeprefix("base_model.model.").rsplit(".", 2)[0]
    return None


def merge_first(folder: str, reason: str, what: str = "cannot be served as an adapter") -> UserError:
    """The refusal of an adapter that would work as a merged model."""
    command = f"grpo-merge --adapter {shlex.quote(folder)} --output merged"
    return UserError(f"{folder} {what} ({reason})", f"run {command}, and give that as --model", code="merge_first")


def damaged(folder: str | Path, fault: object) -> UserError:
    """The refusal of an adapter whose files cannot be used."""
    cause = f"The adapter {folder} is damaged ({' '.join(str(fault).split())[:200]})"
    return UserError(cause, "copy or save it again", code="adapter_damaged")


def _warn_of_other_ends(adapter: str) -> None:
    if not (own := Path(adapter, GENERATION_FILE)).is_file():
        return
    try:
        others = sorted(set(end_tokens(own)) - set(end_tokens(find_file(adapter, GENERATION_FILE))))
    except (ValueError, AttributeError, TypeError) as error:
        raise damaged(adapter, f"{GENERATION_FILE}: {error}") from None
    if others:
        log.warning(
            "%s lists the end tokens %s, but a server ends completions only at the base's and the tokenizer's; "
            "the model that grpo-merge makes has them all",
            *(own, others),
        )


def _asks_for_more(name: str, value: Any) -> bool:
    return name not in _PLAIN_SETTINGS and bool(value) and isinstance(value, bool | list | dict)
