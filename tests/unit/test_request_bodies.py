"""Bodies that cannot be read."""

import asyncio
import json
from typing import Any

import pytest

from grpo_trainer.net import server
from grpo_trainer.net.ports import LOOPBACK, listen
from grpo_trainer.net.routes import Route


async def echo(value):
    return value


ROUTE = Route("POST", "/", echo, dict[str, Any])


@pytest.mark.parametrize(
    ("body", "place"),
    [
        (rb'{"a": ["whole", "half \ud83d"]}', "$.a[1]"),
        (rb'{"a": {"\ud83d": NaN}}', "$.a"),
        (b'{"a": [0, 1e400]}', "$"),
        (b'{"a": %s}' % (b"9" * 5000), "$"),
    ],
    ids=["half an emoji", "half an emoji in a key", "1e400", "5,000 digits"],
)
def test_a_value_that_json_cannot_carry_is_refused_with_its_place(body, place):
    status, reply = asyncio.run(ROUTE.answer(body, {}))
    error = json.loads(reply)["error"]
    assert (status, error["code"], place in error["cause"]) == (422, "request_invalid", True), error


def test_a_body_that_stalls_is_refused_so_that_its_sender_may_try_again(monkeypatch):
    async def half_a_post():
        listener = listen(LOOPBACK, 0)
        async with server.listening(server.build_app([ROUTE]), listener), asyncio.timeout(20):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{")
            reply = await reader.readuntil(b"}}")
            writer.close()
        return reply

    monkeypatch.setattr(server, "STALL_SECONDS", 0.05)
    reply = asyncio.run(half_a_post())
    assert reply.startswith(b"HTTP/1.1 503") and b'"body_stalled"' in reply
