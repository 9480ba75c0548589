import functools
import logging
import os
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import settings

sys.path.append(os.path.join(sys.prefix, "vision"))  # Qwen's processors need torchvision; see scripts/venv.sh.

from grpo_trainer.rollout_api.store import Store
from tests.support.models import save_random_model
from tests.support.roles import ROOT, Role, Server, Service, UnstartedServer, fault_switch
from tests.support.training import bridge_to

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ENGINES = ["transformers", "vllm"]


def pytest_configure(config):
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # So it is in a shell's background, and children inherit it.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if not all("gpu" in Path(each.partition("::")[0]).parts for each in config.args):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The tolerances are a CPU's.
    if "PYTEST_XDIST_WORKER" in os.environ:  # Two tests run at once, and idle OpenMP threads spin.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share vLLM's servers stay in one process, so that each is started once."""
    for item in items:
        if "vllm" in item.name and {"shared_server", "faulty_server"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("vllm"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return functools.cache(lambda family: save_random_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    from tests.support.vision import save_vision_model  # It imports what a machine for the GPU tests may lack.

    return functools.cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, model_folder):
    """One server for each engine and family, started on first use, and handed out with its original weights."""
    servers = {}

    def get(engine, family):
        if (engine, family) not in servers or servers[engine, family].process.poll() is not None:
            lora = {"enable_lora": True, "max_lora_rank": 256} if family == "llama" else {}  # It changes vLLM's layers.
            servers[engine, family] = Server(tmp_path_factory.mktemp("serve"), model_folder(family), engine, **lora)
            return servers[engine, family].ready()
        with bridge_to(servers[engine, family]):
            return servers[engine, family]

    yield get
    for server in servers.values():
        server.stop()


@pytest.fixture(scope="session")
def faulty_server(tmp_path_factory, model_folder):
    """A server whose last worker has the fault that is written to `server.fault`. vLLM gets two workers."""
    servers = {}

    def get(engine):
        if engine not in servers or servers[engine].process.poll() is not None:
            folder, workers = tmp_path_factory.mktemp("faulty"), 2 if engine == "vllm" else 1
            flags = {"tensor_parallel_size": workers, "env": fault_switch(folder / "fault", workers - 1)}
            servers[engine] = Server(folder, model_folder("qwen2"), engine, **flags).ready()
            servers[engine].fault = folder / "fault"
        servers[engine].fault.unlink(missing_ok=True)
        return servers[engine]

    yield get
    for server in servers.values():
        server.stop()


@pytest.fixture(autouse=True)
def seeded_torch():
    """A test's random weights must not depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def logs_reach_caplog(monkeypatch):
    """A command that an earlier test ran in this process has kept them to itself."""
    monkeypatch.setattr(logging.getLogger("grpo_trainer"), "propagate", True)


@pytest.fixture
def followers_find_the_tests(monkeypatch):
    """A second rank runs functions of the tests."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture
def unstarted_server(model_folder):
    return lambda engine, family: UnstartedServer(model_folder(family), engine)


@pytest.fixture(params=ENGINES)
def server(request, shared_server):
    return shared_server(request.param, "llama")


@pytest.fixture(params=[(engine, family) for engine in ENGINES for family in ("llama", "qwen2")], ids="-".join)
def any_server(request, shared_server):
    return shared_server(*request.param)


@pytest.fixture
def embedded_server(shared_server):
    return shared_server("transformers", "llama")


@pytest.fixture
def start(tmp_path):
    """Starts a command in the test's folder, and stops it afterwards."""
    started = []

    def start(command, *arguments, **flags):
        if command == "grpo-serve":
            role = Server(tmp_path, flags.pop("model"), flags.pop("engine"), *arguments, **flags)
        else:
            role = (Service if command in ("grpo-api", "grpo-reward", "grpo-data", "grpo-router") else Role)(
                tmp_path, command, *arguments, **flags
            )
        started.append(role)
        return role

    yield start
    for role in reversed(started):
        role.stop()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def api(start):
    return start("grpo-api").ready()


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "state")) as store:
        store.execute("PRAGMA synchronous = OFF")  # For speed; only a power cut could tell.
        yield store
