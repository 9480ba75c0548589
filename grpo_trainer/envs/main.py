"""grpo-env: samples as many groups as the rollout API has room for, and evaluates when the trainer asks."""

import asyncio
import logging

from grpo_trainer.config.roles import EnvConfig
from grpo_trainer.envs.base import Environment
from grpo_trainer.envs.order import Order
from grpo_trainer.envs.queues import Queue, join
from grpo_trainer.envs.registry import load_environment
from grpo_trainer.envs.rollouts import MAX_REQUESTS_IN_FLIGHT, Sampler, checked_problems, first_error
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.net.waiting import RETRY_SECONDS
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.draws import Draws

log = logging.getLogger(__name__)


def main(config: EnvConfig) -> None:
    environment = load_environment(config.env)
    with first_error():
        asyncio.run(_run(config, environment))


async def _run(config: EnvConfig, environment: Environment) -> None:
    async with open_session() as session:
        sampler = Sampler(config, environment, AsyncClient(session, "grpo-serve", config.server_url))
        await Runner(config, environment, sampler).run(AsyncClient(session, "the rollout API", config.atropos_url))
    log.info("the trainer has finished")


class Runner:
    def __init__(self, config: EnvConfig, environment: Environment, sampler: Sampler) -> None:
        self._config = config
        self._sampler = sampler
        self._order = Order(checked_problems(environment.train_problems()), config.seed)
        self._held_out = checked_problems(environment.eval_problems())
        self._attempt: str | None = None
        self._producing: dict[str, asyncio.Task[None]] = {}
        self._evaluating: str | None = None
        self._last_result: wire.EvaluationResult | None = None

    async def run(self, api: AsyncClient) -> None:
        config = self._config
        name, evaluates = config.env.rpartition(":")[2], bool(self._held_out)
        settings = wire.EnvRegistration(config.group_size, config.max_new_tokens, name, config.weight, None, evaluates)
        queue = await join(api, settings)
        try:
            await self._work(queue)
        finally:
            await queue.leave()

    async def _work(self, queue: Queue) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                limit = MAX_REQUESTS_IN_FLIGHT - len(self._producing)
                work = await queue.reserve(
                    wire.ReserveRequest(
                        queue.env_id, list(self._producing), limit, self._evaluating, self._attempt, self._order.seed
                    )
                )
                if work.finished:
                    break
                if work.attempt not in (None, self._attempt):  # Its predecessor's groups would be dropped.
                    self._abandon_groups()
                    self._attempt = work.attempt
                    self._order.start_at(work.data_position)
                if work.attempt is not None and not await self._sampler.serves(work.attempt):
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                if work.evaluation_id:
                    self._evaluating = work.evaluation_id
                    tasks.create_task(self._evaluate(queue, work.evaluation_id, work.max_token_len))
                for group_id in work.group_ids:
                    self._producing[group_id] = tasks.create_task(self._produce(queue, group_id, work.max_token_len))
            self._abandon_groups()

    def _abandon_groups(self) -> None:
        while self._producing:
            self._producing.popitem()[1].cancel()

    async def _produce(self, queue: Queue, group_id: str, max_token_len: int) -> None:
        index, problem, seed = self._order.draw()
        group = await self._sampler.scored_group(problem, self._config.group_size, seed, max_token_len)
        group.env_id, group.group_id, group.draws = queue.env_id, group_id, Draws(self._order.seed, [index])
        await queue.post(group)
        del self._producing[group_id]

    async def _evaluate(self, queue: Queue, evaluation_id: str, max_token_len: int) -> None:
        if self._last_result is None or self._last_result.evaluation_id != evaluation_id:  # Else the API restarted.
            counts = await self._sampler.correct_counts(self._held_out, max_token_len=max_token_len)
            self._last_result = wire.EvaluationResult(queue.env_id, evaluation_id, sum(counts), len(counts))
        await queue.report(self._last_result)
        if self._evaluating == evaluation_id:
            self._evaluating = None
