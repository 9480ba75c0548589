"""Plays a problem's episodes and grades them: for a group to train on, or for an evaluation."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from random import Random
from statistics import fmean

import numpy as np

from grpo_trainer.base.logs import NEWS
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.rollout import GroupRequests, Policy, PromptTooLong, Sampler, rollout_of
from grpo_trainer.envs.task import Task
from grpo_trainer.errors import UserError, first_error
from grpo_trainer.grading.rubric import Rubric, open_rubric
from grpo_trainer.grading.specs import label
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.wire.episodes import Episode, Group
from grpo_trainer.wire.grading import Item
from grpo_trainer.wire.problems import Problem

log = logging.getLogger(__name__)

MAX_REQUESTS_IN_FLIGHT = 256
LENGTH_REMEDY = "raise --max-prompt-tokens, the trainer's --seq-len or the server's --max-model-len"


@dataclass(frozen=True)
class Evaluation:
    """How the held-out problems went."""

    correct_counts: list[int]
    """For each problem, how many answers the first grader gave 1 or more."""
    part_means: dict[str, float]
    grader_errors: int


class EpisodeRunner:
    """Runs a task's rollouts against a server."""

    def __init__(self, options: TaskOptions, task: Task, rubric: Rubric, server: AsyncClient) -> None:
        self._task, self._rubric, self._sampling = task, rubric, options.sampling
        self._rollout = rollout_of(task.environment, options)
        self.sampler = Sampler(server, options)
        self._settings = {name: getattr(options.sampling, name) for name in ("temperature", "top_p", "top_k")}

    async def scored_group(self, problem: Problem, size: int, seed: int, max_token_len: int = -1) -> Group:
        """Play `size` episodes of the problem, and grade them."""
        episodes = await self._play(problem, GroupRequests(self.sampler, size, seed, self._settings, max_token_len))
        await self._grade(problem, episodes, relative=True)
        return Group(episodes, self._settings | {"max_tokens": self._sampling.max_new_tokens * self._rollout.max_turns})

    async def evaluate(self, samples: int = 1, max_token_len: int = -1) -> Evaluation:
        """Play `samples` episodes of each held-out problem. A lone one is greedy."""
        slots, seeds = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT), Random(self._sampling.seed)
        sampling = {"temperature": 0.0} if samples == 1 else self._settings

        async def attempt(problem: Problem, seed: int) -> list[Episode] | None:
            async with slots:
                try:
                    episodes = await self._play(
                        problem, GroupRequests(self.sampler, samples, seed, sampling, max_token_len)
                    )
                except PromptTooLong:
                    return None
                await self._grade(problem, episodes)
                return episodes

        async with asyncio.TaskGroup() as tasks:
            attempts = [tasks.create_task(attempt(each, seeds.getrandbits(48))) for each in self._task.held_out]
        scored = [episodes for each in attempts if (episodes := each.result())]
        if not scored:
            raise UserError("Every held-out prompt is too long", LENGTH_REMEDY, code="prompt_too_long")
        if too_long := len(attempts) - len(scored):
            log.warning("%d of %d held-out prompts are too long, and were left out", too_long, len(attempts))
        played = [episode for episodes in scored for episode in episodes]
        first, *_ = names = list(played[0].reward_parts)
        return Evaluation(
            [sum(episode.reward_parts[first] >= 1 for episode in episodes) for episodes in scored],
            {name: fmean(episode.reward_parts[name] for episode in played) for name in names},
            sum(episode.grader_error is not None for episode in played),
        )

    async def _play(self, problem: Problem, group: GroupRequests) -> list[Episode]:
        with first_error():
            async with asyncio.TaskGroup() as tasks:
                playing = [tasks.create_task(self._rollout(problem, Policy(group, at))) for at in range(group.size)]
        return [task.result() for task in playing]

    async def _grade(self, problem: Problem, episodes: list[Episode], relative: bool = False) -> None:
        """Add the graders' scores to what the episodes have earned in their turns."""
        items = [item(problem, episode.messages[-1]["content"], _last_turn_ids(episode)) for episode in episodes]
        scores = await self._rubric.score(items, relative)
        self._rubric.require_working()
        shows_steps = not scores.parts or self._rollout.max_turns > 1 or any(episode.reward for episode in episodes)
        for at, episode in enumerate(episodes):
            episode.reward_parts = {name: values[at] for name, values in scores.parts.items()}
            if shows_steps:
                episode.reward_parts["steps"] = episode.reward
            episode.reward += scores.totals[at]
            episode.grader_error = scores.failures[at].cause if at in scores.failures else None


def _last_turn_ids(episode: Episode) -> list[int]:
    sample = episode.samples[-1]
    gaps = np.flatnonzero(np.diff(sample.positions) > 1)
    return sample.tokens[sample.positions[gaps[-1] + 1 if len(gaps) else 0 :]].tolist()


def item(problem: Problem, completion: str, ids: list[int]) -> Item:
    """What a grader is given."""
    return problem.columns | {
        "prompt": problem.prompt,
        "completion": completion,
        "answer": problem.answer,
        "completion_ids": ids,
    }


@asynccontextmanager
async def open_runner(options: TaskOptions, task: Task, server: AsyncClient) -> AsyncIterator[EpisodeRunner]:
    """Start the task's graders, try them once, and yield a runner."""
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
    async with open_rubric(task.graders, options.graders) as rubric:
        problem = task.train[0]
        texts = (str(problem.answer) or "I do not know.", f"\\boxed{{{problem.answer}}}\n#### {problem.answer}")
        await rubric.self_test([item(problem, text, [0]) for text in texts])
        yield EpisodeRunner(options, task, rubric, server)
