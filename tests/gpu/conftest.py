from importlib.util import find_spec

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and to be run alone: pytest tests/gpu")


@pytest.fixture(params=["transformers", "vllm"])
def engine(request):
    if request.param == "vllm":
        from vllm_patching.launch import installed_version

        if not find_spec("vllm") or "cpu" in installed_version():
            pytest.skip("needs a CUDA build of vLLM")
    return request.param
