"""grpo-env: samples as many groups as the rollout API has room for, and evaluates when the trainer asks."""

import asyncio
import logging
import random
from collections.abc import Iterator, Sequence

from grpo_trainer.config.roles import EnvConfig
from grpo_trainer.envs.base import Environment, Problem
from grpo_trainer.envs.queues import Queue, join
from grpo_trainer.envs.registry import load_environment
from grpo_trainer.envs.rollouts import Sampler
from grpo_trainer.errors import UserError
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.net.waiting import RETRY_SECONDS
from grpo_trainer.wire import rollouts as wire

log = logging.getLogger(__name__)

MAX_REQUESTS_IN_FLIGHT = 256


def main(config: EnvConfig) -> None:
    environment = load_environment(config.env)
    if config.top_p < 1:
        log.warning("--top-p %s biases the ratio: the trainer's log-probs are over all tokens", config.top_p)
    try:
        asyncio.run(_run(config, environment))
    except ExceptionGroup as failures:
        while isinstance(failures.exceptions[0], ExceptionGroup):
            failures = failures.exceptions[0]
        raise failures.exceptions[0] from None


async def _run(config: EnvConfig, environment: Environment) -> None:
    async with open_session() as session:
        sampler = Sampler(config, environment, AsyncClient(session, "grpo-serve", config.server_url))
        await Runner(config, environment, sampler).run(AsyncClient(session, "the rollout API", config.atropos_url))
    log.info("the trainer has finished")


class Runner:
    def __init__(self, config: EnvConfig, environment: Environment, sampler: Sampler) -> None:
        self._config = config
        self._sampler = sampler
        self._random = random.Random(config.seed)
        self._problems = _epochs(_checked(environment.train_problems()), self._random)
        self._held_out = _checked(environment.eval_problems())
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
                work = await queue.reserve(list(self._producing), limit, self._evaluating)
                if work.finished:
                    break
                if work.attempt is not None and not await self._sampler.serves(work.attempt):
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                if work.evaluation_id:
                    self._evaluating = work.evaluation_id
                    tasks.create_task(self._evaluate(queue, work.evaluation_id, work.max_token_len))
                for group_id in work.group_ids:
                    self._producing[group_id] = tasks.create_task(self._produce(queue, group_id, work.max_token_len))
            for task in self._producing.values():
                task.cancel()

    async def _produce(self, queue: Queue, group_id: str, max_token_len: int) -> None:
        group = await self._sampler.scored_group(next(self._problems), self._random.getrandbits(48), max_token_len)
        group.env_id, group.group_id = queue.env_id, group_id
        await queue.post(group)
        del self._producing[group_id]

    async def _evaluate(self, queue: Queue, evaluation_id: str, max_token_len: int) -> None:
        slots = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)

        async def solves(problem: Problem) -> bool:
            async with slots:
                return await self._sampler.solves(problem, max_token_len)

        if self._last_result is None or self._last_result.evaluation_id != evaluation_id:  # Else the API restarted.
            async with asyncio.TaskGroup() as tasks:
                verdicts = [tasks.create_task(solves(problem)) for problem in self._held_out]
            correct = sum(each.result() for each in verdicts)
            self._last_result = wire.EvaluationResult(queue.env_id, evaluation_id, correct, len(verdicts))
        await queue.report(self._last_result)
        if self._evaluating == evaluation_id:
            self._evaluating = None


def _checked(problems: Sequence[Problem]) -> list[Problem]:
    listed = list(problems)
    for each in listed:
        if not isinstance(each, Problem):
            raise UserError(f"The environment gave {each!r:.60} as a problem; wrap each in Problem(prompt, answer).")
    return listed


def _epochs(order: list[Problem], rng: random.Random) -> Iterator[Problem]:
    if not order:
        raise UserError("The environment has no problems to train on; make train_problems() return some.")

    def endless() -> Iterator[Problem]:
        while True:
            rng.shuffle(order)
            yield from order

    return endless()
