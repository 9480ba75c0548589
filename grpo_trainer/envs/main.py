"""grpo-env: samples as many groups as the rollout API has room for, and evaluates when the trainer asks."""

import asyncio
import logging
import random
from collections.abc import Iterator, Sequence

from grpo_trainer.config.roles import EnvConfig
from grpo_trainer.envs.base import Environment, Problem
from grpo_trainer.envs.registry import load_environment
from grpo_trainer.envs.rollouts import Sampler
from grpo_trainer.errors import UserError
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting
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
        await Runner(config, environment, sampler, AsyncClient(session, "grpo-api", config.atropos_url)).run()
    log.info("the trainer has finished")


class Runner:
    def __init__(self, config: EnvConfig, environment: Environment, sampler: Sampler, api: AsyncClient) -> None:
        self._config = config
        self._sampler = sampler
        self._api = api
        self._random = random.Random(config.seed)
        self._problems = _epochs(environment.train_problems(), self._random)
        self._held_out = list(environment.eval_problems())
        self._producing: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        env_id = await self._register()
        evaluating: str | None = None
        async with asyncio.TaskGroup() as tasks:
            while True:
                limit = MAX_REQUESTS_IN_FLIGHT - len(self._producing)
                request = wire.ReserveRequest(env_id, list(self._producing), limit, evaluating)
                work: wire.Reservation = await self._api.call("POST", "/reserve", request, wire.Reservation)
                if work.finished:
                    break
                if work.evaluation_id:
                    evaluating = work.evaluation_id
                    tasks.create_task(self._evaluate(env_id, evaluating, work.max_token_len))
                for group_id in work.group_ids:
                    self._producing[group_id] = tasks.create_task(self._produce(env_id, group_id, work.max_token_len))
            for task in self._producing.values():
                task.cancel()

    async def _register(self) -> int:
        name = self._config.env.rpartition(":")[2]
        settings = wire.EnvRegistration(self._config.group_size, desired_name=name, evaluates=bool(self._held_out))
        waiting = Waiting()
        while True:
            admission: wire.EnvAdmission = await self._api.call("POST", "/register-env", settings, wire.EnvAdmission)
            if admission.env_id is not None:
                log.info("registered as %s", admission.wandb_name)
                return admission.env_id
            waiting.say(f"a trainer to register with {self._api.peer}")
            await asyncio.sleep(RETRY_SECONDS)

    async def _produce(self, env_id: int, group_id: str, max_token_len: int) -> None:
        group = await self._sampler.scored_group(next(self._problems), self._random.getrandbits(48), max_token_len)
        group.env_id, group.group_id = env_id, group_id
        await self._api.call("POST", "/scored_data", group)
        del self._producing[group_id]

    async def _evaluate(self, env_id: int, evaluation_id: str, max_token_len: int) -> None:
        slots = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)

        async def solves(problem: Problem) -> bool:
            async with slots:
                return await self._sampler.solves(problem, max_token_len)

        async with asyncio.TaskGroup() as tasks:
            verdicts = [tasks.create_task(solves(problem)) for problem in self._held_out]
        result = wire.EvaluationResult(env_id, evaluation_id, sum(each.result() for each in verdicts), len(verdicts))
        await self._api.call("POST", "/evaluation_result", result)


def _epochs(problems: Sequence[Problem], rng: random.Random) -> Iterator[Problem]:
    order = list(problems)
    if not order:
        raise UserError("The environment has no problems to train on; make train_problems() return some.")

    def endless() -> Iterator[Problem]:
        while True:
            rng.shuffle(order)
            yield from order

    return endless()
