import os

import pytest

from tests.support.in_process import InProcess

# Only scripts/test_adapters.sh sets them, to interpreters that have the packages.
collect_ignore_glob = [] if {"GRPO_TEST_OPENENV", "GRPO_TEST_VERIFIERS"} <= os.environ.keys() else ["test_*.py"]


@pytest.fixture
def server(model_folder):
    return InProcess(model_folder("llama"))
