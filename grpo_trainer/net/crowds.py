"""Bounds what many callers at once can make a role hold: its connections, and the bodies in its memory."""

import asyncio
import resource
import socket
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from grpo_trainer.errors import Refused
from grpo_trainer.net.routes import JSON, error_body

MOST_CONNECTIONS = 4096
SPARE_FILES = 32
"""Kept from connections, so that the role can still open its own files, and accept a connection to refuse it."""
BODIES_AT_ONCE = 4
SMALL_BODY_BYTES = 2**16


class CappedListener(socket.socket):
    """Takes over a listening socket, and answers 503 to a connection for which there is no room."""

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=listener.detach())

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        most = min(MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES)
        if connection.fileno() < most:  # The system gives the lowest free number, so that many are in use.
            return connection, address
        with connection, suppress(OSError):
            connection.send(_refusal(most))
        raise ConnectionAbortedError  # asyncio takes it for a caller that has hung up, and goes on.


def _refusal(most: int) -> bytes:
    cause = f"This role has {most} connections and files open, which is its limit"
    remedy = "close idle connections" + (", or raise its ulimit -n" if most < MOST_CONNECTIONS else "")
    body = error_body(Refused(503, cause, remedy, code="too_many_connections"))
    headers = f"Content-Type: {JSON}\r\nContent-Length: {len(body)}\r\nRetry-After: 1\r\nConnection: close"
    return f"HTTP/1.1 503 Service Unavailable\r\n{headers}\r\n\r\n".encode() + body


def bodies_in_turn() -> Middleware:
    """Lets only a few requests with a large body be read and handled at once. The others wait, unread."""
    turns = asyncio.Semaphore(BODIES_AT_ONCE)

    @web.middleware
    async def in_turn(request: web.Request, handler: Handler) -> web.StreamResponse:
        size_unknown = "Transfer-Encoding" in request.headers or "Content-Encoding" in request.headers
        if not size_unknown and (request.content_length or 0) <= SMALL_BODY_BYTES:
            return await handler(request)
        async with turns:
            return await handler(request)

    return in_turn
