import os

import pytest

from tests.support.roles import Server
from tests.support.training import bridge_to

# Only scripts/test_sglang.sh sets it, in a network namespace and an environment that has SGLang.
collect_ignore_glob = [] if "GRPO_TEST_SGLANG" in os.environ else ["test_*.py"]


@pytest.fixture(scope="session")
def sglang_server(tmp_path_factory, model_folder):
    """As shared_server, but a broadcast brings the original weights back."""
    servers = {}

    def get(family):
        if family not in servers or servers[family].process.poll() is not None:
            lora = {"enable_lora": True} if family == "llama" else {}
            servers[family] = Server(tmp_path_factory.mktemp("serve"), model_folder(family), "sglang", **lora)
            return servers[family].ready()
        with bridge_to(servers[family], "broadcast"):
            return servers[family]

    yield get
    for server in servers.values():
        server.stop()


@pytest.fixture
def server(sglang_server):
    return sglang_server("llama")


@pytest.fixture(params=["llama", "qwen2"])
def any_server(request, sglang_server):
    """Tied and with LoRA enabled; untied, with biases, and without."""
    return sglang_server(request.param)
