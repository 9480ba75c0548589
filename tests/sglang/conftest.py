import os

import pytest

# Only scripts/test_sglang.sh sets it, in a network namespace and an environment that has SGLang.
collect_ignore_glob = [] if "GRPO_TEST_SGLANG" in os.environ else ["test_*.py"]


@pytest.fixture
def server(shared_server):
    return shared_server("sglang", "llama")


@pytest.fixture(params=["llama", "qwen2"])
def any_server(request, shared_server):
    """Tied and with LoRA enabled; untied, with biases, and without."""
    return shared_server("sglang", request.param)
