"""grpo-data: prompts as a service, in one seeded order for all the environments that draw from it."""

import asyncio
import logging
from pathlib import Path

from grpo_trainer.config.derived import part
from grpo_trainer.config.roles import DataConfig
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.data.cursor import Cursor
from grpo_trainer.data.order import problem_at
from grpo_trainer.data.released import released_fields, released_fingerprint
from grpo_trainer.envs.dataset import Dataset
from grpo_trainer.envs.task import Task, load_task
from grpo_trainer.net.ports import listen
from grpo_trainer.net.routes import Route
from grpo_trainer.net.server import build_app, serve_until_signalled
from grpo_trainer.wire.problems import DatasetInfo, Drawn, DrawRequest, Start

log = logging.getLogger(__name__)


def main(config: DataConfig) -> None:
    listen(config.host, config.port).close()
    task = load_task(part(TaskOptions, config), graded=False)
    folder = config.state_dir or Path("grpo_data_state", str(config.port))
    cursor = open_cursor(task, folder, config.seed)
    listener = listen(config.host, config.port)
    log.info("listening on http://%s:%d, with %d problems to train on", config.host, config.port, len(task.train))
    asyncio.run(serve_until_signalled(build_app(routes(task, cursor, config.env), config.demanded_token), listener))


def open_cursor(task: Task, folder: Path, seed: int | None) -> Cursor:
    """The place stored in the folder, which must be one in this task's problems."""
    data = task.environment
    if isinstance(data, Dataset):
        return Cursor(folder, data.fingerprint(), seed, lambda: released_fingerprint(data.released_problems()))
    fingerprint = released_fingerprint(task.train)
    return Cursor(folder, fingerprint, seed, lambda: fingerprint)


def routes(task: Task, cursor: Cursor, env: str) -> list[Route]:
    async def health() -> dict[str, str]:
        return {}

    async def catalogue() -> DatasetInfo:
        return DatasetInfo(task.name, env, len(task.train), cursor.seed, task.train[0], task.held_out, task.graders)

    async def start(request: Start) -> int:
        cursor.start(request.attempt, request.position)
        return cursor.seed

    async def draw(request: DrawRequest) -> Drawn | dict[str, object]:
        index = cursor.draw(request.request_id, request.attempt)
        problem = problem_at(task.train, cursor.seed, index)
        if request.whole:
            return Drawn(cursor.seed, index, problem)
        return {"seed": cursor.seed, "index": index, "problem": released_fields(problem)}

    return [
        Route("GET", "/health", health),
        Route("GET", "/catalogue", catalogue),
        Route("POST", "/start", start, Start),
        Route("POST", "/draw", draw, DrawRequest),
    ]
