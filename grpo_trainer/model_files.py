"""Finds a model's files, in a folder or on the hub, without importing torch."""

from pathlib import Path

from grpo_trainer.errors import UserError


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


def require_model(model: str) -> None:
    """Fail in seconds on a wrong name, which an engine would take a minute to do."""
    if find_file(model, "config.json") is None:
        raise _not_a_model(model)


def _not_a_model(model: str) -> UserError:
    return UserError(
        f"Model '{model}' is neither a folder with a config.json nor a model that the Hugging Face hub lets this "
        "machine read; check the spelling, and for a private or gated model run 'hf auth login'."
    )
