"""An environment's client. It outwaits a peer that is not up yet, or cannot serve for now."""

import asyncio
import socket
from typing import Any

import aiohttp
import msgspec

from grpo_trainer.errors import Refused
from grpo_trainer.net.replies import read_reply, request_headers
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting, cause_of


def open_session() -> aiohttp.ClientSession:
    """No total timeout, since a request waits through an update; no connection cap, which could block a heartbeat."""
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=10)
    return aiohttp.ClientSession(
        timeout=timeout, connector=aiohttp.TCPConnector(limit=0, socket_factory=_probing_socket)
    )


def _probing_socket(address: tuple[Any, ...]) -> socket.socket:
    """Without probes, a request would wait for ever for a peer whose link or machine has gone."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 3)):
        made.setsockopt(socket.IPPROTO_TCP, option, value)
    return made


class AsyncClient:
    """Calls another role from an event loop."""

    def __init__(self, session: aiohttp.ClientSession, role: str, url: str) -> None:
        self._session = session
        self._url = url.rstrip("/")
        self.peer = f"{role} at {self._url}"
        self._waiting = Waiting()

    async def call(
        self, method: str, path: str, body: Any = None, reply_type: Any = Any, timeout: float | None = None
    ) -> Any:
        """`timeout` is for each try."""
        data = None if body is None else msgspec.json.encode(body)
        while True:
            try:
                async with (
                    asyncio.timeout(timeout),
                    self._session.request(method, self._url + path, data=data, headers=request_headers()) as reply,
                ):
                    return read_reply(self.peer, path, reply.status, await reply.read(), reply_type)
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                self._waiting.say(f"{self.peer} to come up ({cause_of(error)})")
            except Refused as error:
                if error.status != 503:
                    raise
                self._waiting.say(f"{self.peer}, which says: {error}")
            await asyncio.sleep(RETRY_SECONDS)
