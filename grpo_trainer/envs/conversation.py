"""Turns between the model and a user's `MultiTurnEnvironment`, whose faults cost only their episode."""

import asyncio
import copy
import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from grpo_trainer.base.logs import printable
from grpo_trainer.base.signals import is_stop
from grpo_trainer.base.threads import in_background
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.base import MultiTurnEnvironment, Step
from grpo_trainer.envs.rollout import EpisodeFailed, Policy
from grpo_trainer.grading.failures import as_reward, failure_from, in_brief, no_reward
from grpo_trainer.wire.atropos import too_deep
from grpo_trainer.wire.episodes import Episode
from grpo_trainer.wire.grading import Failure
from grpo_trainer.wire.limits import NESTING, OBSERVATION_BYTES
from grpo_trainer.wire.problems import Messages, Problem


class Conversation:
    """The rollout of a `MultiTurnEnvironment`."""

    def __init__(self, environment: MultiTurnEnvironment, options: TaskOptions) -> None:
        self._environment, self._options, self.max_turns = environment, options, options.max_turns

    async def __call__(self, problem: Problem, policy: Policy) -> Episode:
        """Go on until the environment ends the episode, or a limit cuts it off."""
        game, reward = copy.copy(self._environment), 0.0
        stop = [game.stop] if isinstance(game.stop, str) else list(game.stop)
        async with policy.group.in_order:  # The copies may share a random generator.
            opening = _as_messages("reset", await self._call("reset", game.reset, problem))
        await policy.begin(opening)
        for turn in range(1, self.max_turns + 1):
            step = await self._call("step", game.step, await policy.respond(stop))
            reward = _with_reward_of(step, reward)
            if step.observation is None or policy.finish_reason == "length":
                break
            observation = _as_messages("step", step.observation)
            if turn == self.max_turns or not await policy.observe(observation):
                policy.finish_reason = "length"
                break
        return policy.episode(reward)

    async def _call(self, name: str, method: Callable[..., Any], argument: Any) -> Any:
        """Off the loop, so that heartbeats go on. It holds the episode's state, so it cannot move to a worker."""

        def on_thread() -> Any:
            try:
                return method(argument)
            except BaseException as error:  # A future cannot carry every kind.
                raise EpisodeFailed(failure_from(error)) from None

        deadline, task = asyncio.timeout(self._options.tool_timeout), asyncio.current_task()
        try:
            async with deadline:
                if inspect.iscoroutinefunction(method):
                    return await method(argument)
                return await asyncio.wrap_future(in_background(on_thread))
        except BaseException as error:  # A model's code may well call sys.exit.
            if isinstance(error, EpisodeFailed | GeneratorExit) or is_stop(error) or (task and task.cancelling()):
                raise
            late = Failure(f"{name}() took over --tool-timeout, {self._options.tool_timeout:g} s")
            raise EpisodeFailed(late if deadline.expired() else failure_from(error)) from None


def _with_reward_of(step: Any, earlier: float) -> float:
    if not isinstance(step, Step):
        raise EpisodeFailed(Failure(f"step() returned no Step: {in_brief(step)}"))
    if (reward := as_reward(step.reward)) is None or as_reward(earlier + reward) is None:
        raise EpisodeFailed(no_reward("step() gave as its reward", step.reward))
    return earlier + reward


def _as_messages(method: str, given: Any) -> Messages:
    """A copy in JSON's values, which every later role can take, whatever the environment does with its own."""
    messages = Problem(given).messages
    if not (messages and isinstance(messages, list) and all(_is_message(each) for each in messages)):
        raise EpisodeFailed(Failure(f"{method}() gave no text and no list of chat messages: {in_brief(given)}"))
    try:
        encoded = msgspec.json.encode(messages)
    except (TypeError, ValueError, RecursionError) as error:
        raise EpisodeFailed(Failure(f"{method}() gave what JSON cannot hold: {printable(str(error))[:200]}")) from None
    if len(encoded) > OBSERVATION_BYTES or too_deep([[copied := msgspec.json.decode(encoded)]]):
        raise EpisodeFailed(Failure(f"{method}() gave over {OBSERVATION_BYTES} bytes, or over {NESTING} levels"))
    return copied


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)
