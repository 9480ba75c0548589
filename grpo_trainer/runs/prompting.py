"""The flags that shaped a run's prompts, as a checkpoint keeps them."""

from pathlib import Path

import msgspec

from grpo_trainer.base.model_files import PROCESSOR_TEMPLATE_FILE, TEMPLATE_FILE
from grpo_trainer.errors import UserError
from grpo_trainer.wire.prompts import Prompting

PROMPTING_FILE = "grpo_prompting.json"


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
