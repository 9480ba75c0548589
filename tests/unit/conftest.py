import pytest


@pytest.fixture(autouse=True)
def starts_no_role(request):
    roles = {"start", "shared_server", "faulty_server"} & set(request.fixturenames)
    assert not roles, "A test that starts a process belongs in tests/integration or tests/e2e."
