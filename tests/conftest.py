import functools
from contextlib import closing

import pytest
from hypothesis import settings

from grpo_trainer.api.store import Store
from tests.support.models import save_random_model
from tests.support.roles import Role, Server, Service
from tests.support.training import bridge_to

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ENGINES = ["transformers", "vllm"]


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return functools.cache(lambda family: save_random_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, model_folder):
    """One server for each engine and family, started on first use, and handed out with its original weights."""
    servers = {}

    def get(engine, family):
        if (engine, family) not in servers:
            servers[engine, family] = Server(tmp_path_factory.mktemp("serve"), model_folder(family), engine)
            return servers[engine, family].ready()
        with bridge_to(servers[engine, family]):
            return servers[engine, family]

    yield get
    for server in servers.values():
        server.stop()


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
            role = (Service if command == "grpo-api" else Role)(tmp_path, command, *arguments, **flags)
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
