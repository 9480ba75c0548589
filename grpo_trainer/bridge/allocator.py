"""The settings of torch's GPU allocator under which CUDA IPC cannot export memory. This file does not import torch."""

import logging
import os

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
