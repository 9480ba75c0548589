"""The flags that shaped a run's prompts, as a checkpoint keeps them."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from grpo_trainer.base.model_files import PROCESSOR_TEMPLATE_FILE, TEMPLATE_FILE, has_vision_tower
from grpo_trainer.config.options import TowerOptions
from grpo_trainer.errors import UserError
from grpo_trainer.wire.prompts import Prompting

PROMPTING_FILE = "grpo_prompting.json"
Config = TypeVar("Config", bound=TowerOptions)


def save_prompting(prompting: Prompting, folder: Path) -> None:
    """Write them into a model's folder. A template replaces the tokenizer's, where every library will find it."""
    if prompting != Prompting():
        (folder / PROMPTING_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(prompting)) + b"\n")
    if prompting.chat_template:
        (folder / TEMPLATE_FILE).write_text(prompting.chat_template, "utf-8")
        (folder / PROCESSOR_TEMPLATE_FILE).unlink(missing_ok=True)


def read_prompting(model: str | Path) -> Prompting:
    """Those that a model's folder keeps, if any."""
    if not (path := Path(model, PROMPTING_FILE)).is_file():
        return Prompting()
    try:
        return msgspec.json.decode(path.read_bytes(), type=Prompting)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise UserError(
            f"{path} is damaged ({error})", "remove it, and give its flags", code="file_unreadable"
        ) from None


def with_images_settled(config: Config, model: str, has_images: Callable[[], bool] = lambda: False) -> Config:
    """Settle --images and --image-size where the flags leave them open: as the checkpoint was trained, or by the data.

    `has_images` is asked only for a model with a vision tower.
    """
    saved = read_prompting(model)
    if config.images and not has_vision_tower(model):
        raise UserError(f"'{model}' has no vision tower", "leave out --images", code="images_unsupported")
    is_open = config.images is None and has_vision_tower(model)
    if config.images or (is_open and (saved.images or config.image_size or has_images())):
        return config.with_flags(images=True, image_size=config.image_size or saved.image_size)
    if config.image_size:
        cause = f"--image-size would have no effect, as '{model}' is shown no images"
        raise UserError(cause, "leave it out", code="flags_conflict")
    return config.with_flags(images=False)
