import os

import pytest

from tests.support.in_process import InProcess
from tests.support.models import save_random_model

# Only scripts/test_adapters.sh sets them, to interpreters that have the packages.
collect_ignore_glob = [] if {"GRPO_TEST_OPENENV", "GRPO_TEST_VERIFIERS"} <= os.environ.keys() else ["test_*.py"]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its tokens are bytes, so a schema needs a long context."""
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama", max_position_embeddings=4096)


@pytest.fixture
def server(model):
    return InProcess(model)
