"""Turns problems into scored groups, or into an evaluation."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from random import Random
from statistics import fmean

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.base import Problem
from grpo_trainer.envs.episodes import Episode, Player, PromptTooLong
from grpo_trainer.envs.task import Task
from grpo_trainer.errors import UserError
from grpo_trainer.grading.rubric import Rubric, Scores, open_rubric
from grpo_trainer.grading.specs import label
from grpo_trainer.logs import NEWS
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.wire.grading import Item
from grpo_trainer.wire.rollouts import Group

log = logging.getLogger(__name__)

MAX_REQUESTS_IN_FLIGHT = 256
LENGTH_REMEDY = "raise --max-prompt-tokens, the trainer's --seq-len or the server's --max-model-len"


@dataclass(frozen=True)
class Evaluation:
    correct_counts: list[int]
    """For each problem, how many answers the first grader gave 1 or more."""
    part_means: dict[str, float]
    grader_errors: int


class Sampler:
    def __init__(self, options: TaskOptions, task: Task, rubric: Rubric, server: AsyncClient) -> None:
        self._options = options
        self._task = task
        self._rubric = rubric
        self.player = Player(options, task.environment, server)
        self._shaping = {"temperature": options.temperature, "top_p": options.top_p, "top_k": options.top_k}

    async def scored_group(self, problem: Problem, size: int, seed: int, max_token_len: int = -1) -> Group:
        episodes = await self.player.play(problem, size, seed, max_token_len, self._shaping)
        scores = await self._score(problem, episodes, relative=True)
        versions = [each.version for each in episodes if each.version]
        return Group(
            tokens=[each.tokens for each in episodes],
            masks=[each.mask for each in episodes],
            scores=list(scores.totals),
            inference_logprobs=[each.logprobs for each in episodes],
            messages=[each.messages for each in episodes],
            generation_params=self._shaping | {"max_tokens": self._options.max_new_tokens * self.player.turns},
            finish_reasons=[each.finish_reason for each in episodes],
            reward_parts=scores.parts,
            grader_errors={row: each.cause for row, each in scores.failures.items()},
            weight_version=min(versions, key=lambda each: each.number, default=None),
        )

    async def evaluate(self, samples: int = 1, max_token_len: int = -1) -> Evaluation:
        """A lone answer is greedy."""
        slots, seeds = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT), Random(self._options.seed)
        sampling = {"temperature": 0.0} if samples == 1 else self._shaping

        async def attempt(problem: Problem, seed: int) -> Scores | None:
            async with slots:
                try:
                    return await self._score(
                        problem, await self.player.play(problem, samples, seed, max_token_len, sampling)
                    )
                except PromptTooLong:
                    return None

        async with asyncio.TaskGroup() as tasks:
            attempts = [tasks.create_task(attempt(each, seeds.getrandbits(48))) for each in self._task.held_out]
        scored = [scores for each in attempts if (scores := each.result())]
        if not scored:
            raise UserError("Every held-out prompt is too long", LENGTH_REMEDY, code="prompt_too_long")
        if too_long := len(attempts) - len(scored):
            log.warning("%d of %d held-out prompts are too long, and were left out", too_long, len(attempts))
        return Evaluation(
            [sum(value >= 1 for value in next(iter(each.parts.values()))) for each in scored],
            {name: fmean(value for each in scored for value in each.parts[name]) for name in scored[0].parts},
            sum(len(each.failures) for each in scored),
        )

    async def _score(self, problem: Problem, episodes: list[Episode], relative: bool = False) -> Scores:
        scores = await self._rubric.score(
            [item(problem, each.completion, each.last_turn_ids) for each in episodes], relative
        )
        self._rubric.require_working()
        earned = [each.step_rewards for each in episodes]
        if scores.parts and not any(earned) and self.player.turns == 1:
            return scores
        totals = [sum(pair) for pair in zip(scores.totals, earned, strict=True)]
        return Scores(totals, scores.parts | {"steps": earned}, scores.failures)


def item(problem: Problem, completion: str, ids: list[int]) -> Item:
    return problem.columns | {
        "prompt": problem.prompt,
        "completion": completion,
        "answer": problem.answer,
        "completion_ids": ids,
    }


@asynccontextmanager
async def open_sampler(options: TaskOptions, task: Task, server: AsyncClient) -> AsyncIterator[Sampler]:
    graders = (
        " + ".join(
            label(spec) if weight == 1 else f"{weight:g} x {label(spec)}" for spec, weight in task.graders.items()
        )
        or "its steps"
    )
    log.info(
        "%s: %d problems to train on, %d held out; graded by %s",
        task.name,
        task.train_count,
        len(task.held_out),
        graders,
        extra=NEWS,
    )
    async with open_rubric(task.graders, options) as rubric:
        problem = task.train[0]
        texts = (str(problem.answer) or "I do not know.", f"\\boxed{{{problem.answer}}}\n#### {problem.answer}")
        await rubric.self_test([item(problem, text, [0]) for text in texts])
        yield Sampler(options, task, rubric, server)
