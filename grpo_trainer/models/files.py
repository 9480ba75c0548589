"""Finds a model's files, in a folder or on the hub, without importing torch."""

import hashlib
import json
import os
from pathlib import Path

from grpo_trainer.errors import UserError

REMOTE_CODE_VARIABLE = "GRPO_TRUST_REMOTE_CODE"
"""Private: how --trust-remote-code reaches every loader, in a role and in the processes that it starts."""


def trusts_remote_code() -> bool:
    return os.environ.get(REMOTE_CODE_VARIABLE) == "1"


def canonical_name(model: str) -> str:
    """One spelling for a model, so that roles started in different folders can compare theirs."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def find_file(model: str, filename: str) -> Path | None:
    """The local path of one of the model's files, downloaded if need be; None if the model has no such file."""
    if Path(model).is_dir():
        path = Path(model) / filename
        return path if path.is_file() else None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, filename))
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise _not_a_model(model) from error


def weight_files(model: str) -> list[Path]:
    if single := find_file(model, "model.safetensors"):
        return [single]
    index = find_file(model, "model.safetensors.index.json")
    shards = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index else []
    return [path for shard in shards if (path := find_file(model, shard))]


def fingerprint(model: str) -> str:
    """Tells two models apart by samples of their safetensors files, wherever they lie; without any, by name."""
    if not (paths := weight_files(model)):
        return canonical_name(model)
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            for part in range(256):
                file.seek(part * path.stat().st_size // 256)
                digest.update(file.read(1024))
    return digest.hexdigest()


def require_model(model: str) -> None:
    """Fail in seconds on a wrong name, which an engine would take a minute to do."""
    if find_file(model, "config.json") is None:
        refuse_run_directory(Path(model))
        raise _not_a_model(model)


def refuse_run_directory(folder: Path) -> None:
    if checkpoints := sorted(folder.glob("*step_*[0-9]"), key=lambda each: (len(each.name), each.name)):
        raise UserError(f"{folder} is a run's directory; give one of its checkpoints, such as {checkpoints[-1]}.")


def _not_a_model(model: str) -> UserError:
    return UserError(
        f"Model '{model}' is neither a folder with a config.json nor a model that the Hugging Face hub lets this "
        "machine read; check the spelling, and for a private or gated model run 'hf auth login'."
    )
