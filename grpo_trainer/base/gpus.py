"""What the environment says of the GPUs and the ranks, read without importing torch."""

import logging
import os
import subprocess
from contextlib import suppress

log = logging.getLogger(__name__)

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_UNSHAREABLE = ("expandable_segments:true", "backend:cudamallocasync")


def unshareable_settings() -> list[tuple[str, str]]:
    """Each such setting in this process's environment, after the variable that holds it."""
    return [
        (variable, setting)
        for variable in _VARIABLES
        for setting in os.environ.get(variable, "").split(",")
        if setting.replace(" ", "").lower() in _UNSHAREABLE
    ]


def drop_unshareable_settings() -> None:
    """Remove those settings, so that a trainer can map a server's weights. Call it before importing torch."""
    for variable, setting in unshareable_settings():
        log.info("ignoring %s in %s, as a trainer could not share the server's memory", setting.strip(), variable)
        if rest := [each for each in os.environ.pop(variable, "").split(",") if each != setting]:
            os.environ[variable] = ",".join(rest)


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them."""
    if (given := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [each for each in listed_gpus(given) if each != "-1"]
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    return []


def listed_gpus(text: str) -> list[str]:
    return [each.strip() for each in text.split(",") if each.strip()]


def torchrun_size() -> int:
    """How many ranks torchrun has started, or 1 without it."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1
