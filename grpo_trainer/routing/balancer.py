"""vllm-router chooses each request's server, by its prompt and their loads, and retries elsewhere after a failure.

It would drop fields of /generate, and pass any route on to a server. So it is given only a request's prompt and a
ticket. Its workers are loopback ports of ours, one for each server, where the ticket's own request is sent on.
"""

import asyncio
import math
import signal
import sys
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import aiohttp

from grpo_trainer.errors import PeerFailure, Refused, UserError
from grpo_trainer.launcher.processes import signal_when_parent_dies
from grpo_trainer.net.ports import LOOPBACK, free_ports, listen
from grpo_trainer.net.routes import Route
from grpo_trainer.net.server import build_app, listening
from grpo_trainer.net.token import without_token
from grpo_trainer.routing.backends import Backend, Backends, Reply

_PATH = "/v1/completions"
_SETTINGS = {
    "policy": "cache_aware",
    # A system prompt makes all prompts alike, so the loads must count from the first requests.
    "balance-abs-threshold": 1,
    "balance-rel-threshold": 1.2,
    # Until its breaker opens, a retry would go to the same server.
    "cb-failure-threshold": 1,
    "cb-success-threshold": 1,
    "cb-timeout-duration-secs": 2,
    "worker-startup-check-interval": 1,
    "log-level": "error",
}


@dataclass
class _Ticket:
    path: str
    body: bytes
    reply: Reply | None = None


class Balancer:
    def __init__(self, session: aiohttp.ClientSession, backends: Backends) -> None:
        self._session = session
        self._backends = backends
        self._tickets: dict[str, _Ticket] = {}

    async def send(self, path: str, body: bytes, prompt: list[int]) -> Reply:
        self._backends.require_fit()
        ticket = self._tickets[name := uuid.uuid4().hex] = _Ticket(path, body)
        try:
            async with self._session.post(self._url + _PATH, json={"prompt": prompt, "ticket": name}) as reply:
                await reply.read()
        finally:
            del self._tickets[name]
        if ticket.reply is None:
            raise Refused(503, "No server answered in time", "send the request again", code="no_server")
        return ticket.reply

    @asynccontextmanager
    async def running(self, timeout_seconds: float) -> AsyncIterator[Callable[[], Coroutine[Any, Any, None]]]:
        """Yields a wait that fails when vllm-router ends."""
        require_router()
        async with AsyncExitStack() as held:
            workers = []
            for backend in self._backends.all:
                workers.append(f"http://{LOOPBACK}:{(listener := listen(LOOPBACK, 0)).getsockname()[1]}")
                relay = Route("POST", _PATH, partial(self._relay, backend), dict[str, Any], cancellable=True)
                app = build_app([Route("GET", "/health", _well), relay], guarded=False)
                await held.enter_async_context(listening(app, listener))
            process = await self._start(workers, timeout_seconds)
            held.push_async_callback(_end, process)
            while not await self._answers():
                await (asyncio.sleep(0.1) if process.returncode is None else _fail_at_end(process))
            yield partial(_fail_at_end, process)

    async def _relay(self, backend: Backend, request: dict[str, Any]) -> None:
        if (ticket := self._tickets.get(str(request.get("ticket")))) is None:
            raise Refused(404, "This port is private to grpo-router.", code="no_server")
        if backend not in self._backends.fit():
            raise Refused(503, backend.trouble, code="no_server")
        ticket.reply = await self._backends.send(backend, "POST", ticket.path, ticket.body)
        if ticket.reply[0] >= 500:
            raise Refused(503, "Another server may do better.", code="no_server")
        backend.answered += 1

    async def _start(self, workers: list[str], timeout_seconds: float) -> asyncio.subprocess.Process:
        port, metrics_port = free_ports(2)
        self._url = f"http://{LOOPBACK}:{port}"
        places = {"host": LOOPBACK, "port": port, "prometheus-host": LOOPBACK, "prometheus-port": metrics_port}
        settings = _SETTINGS | places | {"request-timeout-secs": math.ceil(timeout_seconds)}
        settings["retry-max-retries"] = len(workers) + 1
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "vllm_router.launch_router", *flags, "--worker-urls", *workers),
            env={name: value for name, value in without_token().items() if not name.lower().endswith("_proxy")},
            stdout=asyncio.subprocess.DEVNULL,
            preexec_fn=partial(signal_when_parent_dies, signal.SIGKILL),
        )

    async def _answers(self) -> bool:
        with suppress(aiohttp.ClientError):
            async with self._session.get(f"{self._url}/health") as reply:
                return reply.ok
        return False


def require_router() -> None:
    if find_spec("vllm_router") is None:
        raise UserError(
            "Several servers need vllm-router", "install this package's 'vllm-router' extra", code="not_installed"
        )


async def _well() -> None:
    """vllm-router would not start without every worker, so only a request finds one unfit."""


async def _fail_at_end(process: asyncio.subprocess.Process) -> None:
    raise PeerFailure(f"vllm-router exited with code {await process.wait()}", "see what it printed", code="role_failed")


async def _end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
