"""grpo-env: samples as many groups as the rollout API has room for, and evaluates when the trainer asks."""

import asyncio
import logging
from functools import partial

from grpo_trainer.base.logs import quote_prints
from grpo_trainer.config.roles import EnvConfig
from grpo_trainer.data.sources import USUAL_MOST
from grpo_trainer.engines.router import one_url
from grpo_trainer.envs.dry_run import dry_run
from grpo_trainer.envs.producer import GroupProducer, QueueFiller
from grpo_trainer.envs.runner import open_runner
from grpo_trainer.envs.task import Task, load_task
from grpo_trainer.errors import first_error
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.net.client import Client
from grpo_trainer.wire.weights import WEIGHTS_PATH, ServerInfo

log = logging.getLogger(__name__)


def main(config: EnvConfig) -> None:
    sees_images = partial(takes_images, config.server_urls[0])
    if config.dry_run:
        return dry_run(config, load_task(config, sees_images=sees_images), config.server_urls[0])
    quote_prints()  # Before users' code is loaded, as its loggers keep the stream that they find.
    _warn_of_long_evaluation(config, task := load_task(config, sees_images=sees_images))
    with first_error():
        asyncio.run(_run(config, task))


def takes_images(server_url: str) -> bool:
    """Wait for a server, and ask it."""
    return Client("grpo-serve", server_url).call_patiently("GET", WEIGHTS_PATH, reply_type=ServerInfo).served.images


def _warn_of_long_evaluation(config: EnvConfig, task: Task) -> None:
    """A data set's own test split can be far larger than what we would hold out, and the user may not know of it."""
    if task.has_rewards and config.eval_limit is None and len(task.held_out) > USUAL_MOST:
        log.warning(
            "the trainer will wait for answers to all %d held-out problems, before step 1 and at every evaluation; "
            "--eval-limit 200 takes the first 200, and 0 none",
            len(task.held_out),
        )


async def _run(config: EnvConfig, task: Task) -> None:
    async with open_session() as session, one_url(config.server_urls, config.request_timeout) as url:
        server, api = (
            AsyncClient(session, "grpo-serve", url),
            AsyncClient(session, "the rollout API", config.atropos_url),
        )
        async with open_runner(config, task, server) as runner:
            await QueueFiller(config, task, runner, GroupProducer(config, task, runner, session), server).run(api)
    log.info("the trainer has finished")
