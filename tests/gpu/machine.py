"""The hardware and the versions that head the summary of scripts/test_gpu.sh."""

import os
import platform
import subprocess
from importlib import metadata

import psutil
import torch

from tests.gpu.parts import NO_GPU

PACKAGES = ("torch", "triton", "transformers", "peft", "vllm")


def describe():
    host = f"{os.cpu_count()} {platform.machine()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB of memory"
    versions = [f"Python {platform.python_version()}", *map(_version, PACKAGES)]
    return "\n".join([_gpus(), host, ", ".join(versions)])


def _gpus():
    if not torch.cuda.is_available():
        return f"**This ran on the CPU, as {NO_GPU}**"
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    names = [f"{each.name} ({each.total_memory / 1e9:.0f} GB, capability {each.major}.{each.minor})" for each in gpus]
    driver = subprocess.getoutput("nvidia-smi --query-gpu=driver_version --format=csv,noheader").partition("\n")[0]
    return f"{', '.join(names)}; CUDA {torch.version.cuda}; driver {driver}"


def _version(package):
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"
