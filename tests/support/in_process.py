"""The embedded engine's real routes, without HTTP between."""

from contextlib import asynccontextmanager

import msgspec

from grpo_trainer.config.roles import ServeConfig
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.engines.embedded.server import load_engine
from grpo_trainer.engines.http_app import generation_routes
from grpo_trainer.envs.runner import open_runner
from grpo_trainer.envs.task import load_task
from grpo_trainer.net.replies import read_reply


class InProcess:
    def __init__(self, folder, **flags):
        config = ServeConfig.from_flags(model_name=str(folder), **flags)
        self.routes = {each.path: each for each in generation_routes(load_engine(config), config)}
        self.paths = []

    async def call(self, method, path, body, reply_type):
        self.paths.append(path)
        return read_reply("it", path, *await self.routes[path].answer(msgspec.json.encode(body), {}), reply_type)


@asynccontextmanager
async def running_task(server, **flags):
    """Yields a task and its runner. `server` is an `InProcess` or an `AsyncClient`."""
    options = TaskOptions.from_flags(**{"max_new_tokens": 4, "grader_workers": 1} | flags)
    async with open_runner(options, task := load_task(options), server) as runner:
        yield task, runner
