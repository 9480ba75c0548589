"""A reward service that misbehaves as it is told to."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

from aiohttp import web

from grpo_trainer.net.ports import free_ports
from tests.support.environments import noise


class Judge:
    """`fault` gets the request's number and its items, and returns a reply to send in place of the rewards, if any."""

    def __init__(self, fault, seconds=0.0, workers=100):
        self.fault, self.seconds, self.workers = fault, seconds, asyncio.Semaphore(workers)
        self.times, self.at_once, self.most_at_once = [], 0, 0

    async def score(self, request):
        items = (await request.json())["items"]
        self.times.append(time.monotonic())
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        async with self.workers:
            await asyncio.sleep(self.seconds)
        self.at_once -= 1
        reply = self.fault(len(self.times), items)
        if reply == "hang up":
            request.transport.abort()
        if isinstance(reply, int):
            return web.json_response({"detail": "No."}, status=reply)
        if isinstance(reply, web.Response):
            return reply
        return web.Response(text=json.dumps({"rewards": reply or [noise(each["completion"]) for each in items]}))

    @asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.router.add_post("/score", self.score)
        await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
        await web.TCPSite(runner, "127.0.0.1", port := free_ports(1)[0]).start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            await runner.cleanup()
