"""The next group worth posting: prompts that are too long are passed over, and by choice, groups that are tied."""

import logging
from random import Random

from aiohttp import ClientSession

from grpo_trainer.config.tasks import GroupOptions
from grpo_trainer.envs.base import Problem
from grpo_trainer.envs.episodes import PromptTooLong
from grpo_trainer.envs.order import Order, OwnOrder, SharedOrder
from grpo_trainer.envs.rollouts import LENGTH_REMEDY, Sampler
from grpo_trainer.envs.task import Task
from grpo_trainer.errors import UserError
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.wire.draws import Draws
from grpo_trainer.wire.rollouts import Group

log = logging.getLogger(__name__)

TOO_LONG_IN_A_ROW = 1000


class Supply:
    def __init__(self, options: GroupOptions, task: Task, sampler: Sampler, session: ClientSession) -> None:
        self.order: Order = OwnOrder(task.train, options.seed)
        if task.service and options.data_url:
            self.order = SharedOrder(AsyncClient(session, "grpo-data", options.data_url), task.service.seed)
        self.last_problem: Problem | None = None
        self._options = options
        self._sampler = sampler
        self._too_long = self._given_up = 0

    async def next_group(self, max_token_len: int = -1) -> Group:
        draws, tries = Draws(self.order.seed, []), 1 + self._options.dynamic_sampling * self._options.max_resamples
        tied_at = []
        for _ in range(tries):
            group = await self._group_that_fits(draws, max_token_len)
            if not group.tied:
                break
            tied_at.append(group.scores[0])
        if len(tied_at) == tries > 1:
            self._explain(tied_at)
        group.draws = draws
        return group

    async def _group_that_fits(self, draws: Draws, max_token_len: int) -> Group:
        for _ in range(TOO_LONG_IN_A_ROW):
            index, problem = await self.order.draw()
            self.last_problem, seed = problem, Random(f"{self.order.seed} sample {index}").getrandbits(48)
            draws.indices.append(index)
            try:
                return await self._sampler.scored_group(problem, self._options.group_size, seed, max_token_len)
            except PromptTooLong as error:
                draws.too_long += 1
                self._too_long += 1
                last = str(error)
                if self._too_long.bit_count() == 1:  # Ever more seldom.
                    log.warning("passed over %d prompt(s) that are too long; the last has %s", self._too_long, last)
        raise UserError(
            f"{TOO_LONG_IN_A_ROW} prompts in a row are too long (the last has {last})",
            LENGTH_REMEDY,
            code="prompt_too_long",
        )

    def _explain(self, rewards: list[float]) -> None:
        self._given_up += 1
        if self._given_up.bit_count() == 1:
            if len(set(rewards)) > 1:
                why = "each problem is always or never solved; raise --temperature or --group-size"
            else:
                why = f"every answer earned {rewards[0]:g}; the task is too easy or too hard, or the grader is broken"
            log.warning(
                "dynamic sampling has given up %d time(s), after %d tied groups in a row: %s (try --dry-run)",
                *(self._given_up, len(rewards), why),
            )
