"""These tests are for a GPU. Without one, all that does not ask for `cuda` runs on the CPU, which keeps it working."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from grpo_trainer.base.devices import default_device


@pytest.fixture(autouse=True)
def alone(pytestconfig):
    """Among the other tests the GPU is hidden, and on a CPU these would add minutes and little else."""
    paths = [Path(each.partition("::")[0]).resolve() for each in pytestconfig.args]
    if not all(each.is_relative_to(Path(__file__).resolve().parent) for each in paths):
        pytest.skip("runs only with scripts/test_gpu.sh, or as pytest tests/gpu")


@pytest.fixture
def device():
    return default_device()


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["transformers", "vllm"])
def engine(request):
    if request.param == "vllm":
        from vllm_patching.versions import installed_version

        if not find_spec("vllm") or "cpu" in installed_version():
            pytest.skip("needs a CUDA build of vLLM")
    return request.param


@pytest.fixture
def report(request, record_property):
    """Puts a figure of this case into the summary of scripts/test_gpu.sh."""
    return partial(record_property, request.node.callspec.id)
