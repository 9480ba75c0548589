"""grpo-env: samples as many groups as the rollout API has room for, and evaluates when the trainer asks."""

import asyncio
import logging
import os

from grpo_trainer.config.roles import EnvConfig
from grpo_trainer.data.sources import USUAL_MOST
from grpo_trainer.envs.dry_run import dry_run
from grpo_trainer.envs.queues import Queue, join
from grpo_trainer.envs.rollouts import MAX_REQUESTS_IN_FLIGHT, Sampler, open_sampler
from grpo_trainer.envs.supply import Supply
from grpo_trainer.envs.task import Task, load_task
from grpo_trainer.errors import first_error
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting
from grpo_trainer.routing.main import one_url
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.weights import WEIGHTS_PATH, ServerInfo, WeightVersion

log = logging.getLogger(__name__)


def main(config: EnvConfig) -> None:
    task = load_task(config)
    if config.dry_run:
        return dry_run(config, task, config.server_urls[0])
    _warn_of_long_evaluation(config, task)
    with first_error():
        asyncio.run(_run(config, task))


def _warn_of_long_evaluation(config: EnvConfig, task: Task) -> None:
    """A data set's own test split can be far larger than what we would hold out, and the user may not know of it."""
    if config.eval_limit is None and len(task.held_out) > USUAL_MOST:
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
        async with open_sampler(config, task, server) as sampler:
            await Runner(config, task, sampler, Supply(config, task, sampler, session), server).run(api)
    log.info("the trainer has finished")


class Runner:
    def __init__(self, config: EnvConfig, task: Task, sampler: Sampler, supply: Supply, server: AsyncClient) -> None:
        self._config = config
        self._task = task
        self._sampler = sampler
        self._server = server
        self._supply = supply
        self._waiting = Waiting()
        self._attempt: str | None = None
        self._producing: dict[str, asyncio.Task[None]] = {}
        self._evaluating: str | None = None
        self._evaluation: asyncio.Task[None] | None = None
        self._last_result: wire.EvaluationResult | None = None

    async def run(self, api: AsyncClient) -> None:
        config, name, evaluates = self._config, self._task.name, bool(self._task.held_out)
        settings = wire.EnvRegistration(config.group_size, config.max_new_tokens, name, config.weight, None, evaluates)
        settings.instance = os.environ.get(wire.INSTANCE_VARIABLE)
        queue = await join(api, settings)
        try:
            await self._work(queue)
        finally:
            await queue.leave()

    async def _work(self, queue: Queue) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                limit, seed = MAX_REQUESTS_IN_FLIGHT - len(self._producing), self._supply.order.seed
                state = list(self._producing), limit, self._evaluating, self._attempt, seed, bool(self._task.service)
                work = await queue.reserve(wire.ReserveRequest(queue.env_id, *state))
                if work.finished:
                    break
                if work.attempt not in (None, self._attempt):  # Its predecessor's groups would be dropped.
                    self._abandon_work()
                    self._attempt = work.attempt
                    await self._supply.order.start_at(work.attempt or "", work.data_position)
                if work.attempt is not None:
                    self._sampler.player.oldest_version = WeightVersion(work.attempt, work.version_number)
                if work.attempt is not None and not await self._server_holds(work.attempt):
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                if work.evaluation_id:
                    self._evaluating = work.evaluation_id
                    self._evaluation = tasks.create_task(self._evaluate(queue, work.evaluation_id, work.max_token_len))
                for group_id in work.group_ids:
                    self._producing[group_id] = tasks.create_task(self._produce(queue, group_id, work.max_token_len))
            self._abandon_work()

    async def _server_holds(self, attempt: str) -> bool:
        """Whether it has this trainer's weights. Another server's answers would never improve."""
        version = (await self._server.call("GET", WEIGHTS_PATH, reply_type=ServerInfo)).weight_version
        if version is not None and version.attempt == attempt:
            return True
        self._waiting.say(f"the trainer to attach to {self._server.peer}; both must name the same servers")
        return False

    def _abandon_work(self) -> None:
        if self._evaluation:
            self._evaluation.cancel()
        self._evaluating = None
        while self._producing:
            self._producing.popitem()[1].cancel()

    async def _produce(self, queue: Queue, group_id: str, max_token_len: int) -> None:
        group = await self._supply.next_group(max_token_len)
        group.env_id, group.group_id = queue.env_id, group_id
        await queue.post(group)
        del self._producing[group_id]

    async def _evaluate(self, queue: Queue, evaluation_id: str, max_token_len: int) -> None:
        if self._last_result is None or self._last_result.evaluation_id != evaluation_id:  # Else the API restarted.
            found = await self._sampler.evaluate(max_token_len=max_token_len)
            correct, total = sum(found.correct_counts), len(found.correct_counts)
            self._last_result = wire.EvaluationResult(
                queue.env_id, evaluation_id, correct, total, self._task.name, found.part_means, found.grader_errors
            )
        await queue.report(self._last_result)
        if self._evaluating == evaluation_id:
            self._evaluating = None
