"""Turns between the model and a user's `MultiTurnEnvironment`, whose faults cost only their episode."""

import copy
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

import msgspec

from grpo_trainer.base.logs import printable
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.base import MultiTurnEnvironment, Step
from grpo_trainer.envs.rollout import EpisodeFailed, GroupRequests, Policy
from grpo_trainer.envs.user_calls import TookTooLong, UserCalls
from grpo_trainer.grading.failures import as_reward, in_brief, no_reward
from grpo_trainer.wire.episodes import Episode
from grpo_trainer.wire.grading import Failure
from grpo_trainer.wire.images import part_by_url, with_image_parts
from grpo_trainer.wire.limits import NESTING, OBSERVATION_BYTES, too_deep
from grpo_trainer.wire.problems import Messages, Problem


class Conversation:
    """The rollout of a `MultiTurnEnvironment`."""

    def __init__(self, environment: MultiTurnEnvironment, options: TaskOptions) -> None:
        self._environment, self._options, self.max_turns = environment, options, options.max_turns

    async def __call__(self, problem: Problem, policy: Policy) -> Episode:
        """Go on until the environment ends the episode, or a limit cuts it off."""
        game = copy.copy(self._environment)
        stop = [game.stop] if isinstance(game.stop, str) else list(game.stop)
        with closing(UserCalls(self._options.tool_timeout)) as calls:
            opening = await _in_order(policy.group, lambda: calls.call("reset", partial(game.reset, problem)))
            await policy.begin(_as_messages("reset", opening))
            for turn in range(1, self.max_turns + 1):
                step = await calls.call("step", partial(game.step, await policy.respond(stop)))
                policy.earned += (reward := _reward_of(step, policy.earned))
                policy.recorder.credit(reward)
                if step.observation is None or policy.finish_reason == "length":
                    break
                observation = _as_messages("step", step.observation)
                if turn == self.max_turns or not await policy.observe(observation):
                    policy.finish_reason = "length"
                    break
        return policy.episode(policy.earned)


async def _in_order(group: GroupRequests, reset: Callable[[], Awaitable[Any]]) -> Any:
    """Reset a group's copies one by one, as they may share a random generator, until one hangs."""
    async with group.in_order:
        if not group.has_hung:
            try:
                return await reset()
            except TookTooLong:
                group.has_hung = True  # Else the group would wait out each copy's deadline in turn.
                raise
    return await reset()


def _reward_of(step: Any, earlier: float) -> float:
    if not isinstance(step, Step):
        raise EpisodeFailed(Failure(f"step() returned no Step: {in_brief(step)}"))
    if (reward := as_reward(step.reward)) is None or as_reward(earlier + reward) is None:
        raise EpisodeFailed(no_reward("step() gave as its reward", step.reward))
    return reward


def _as_messages(method: str, given: Any) -> Messages:
    """A copy in JSON's values, which every later role can take, whatever the environment does with its own."""
    messages = Problem(given).messages
    if not (messages and isinstance(messages, list) and all(_is_message(each) for each in messages)):
        raise EpisodeFailed(Failure(f"{method}() gave no text and no list of chat messages: {in_brief(given)}"))
    try:
        encoded = msgspec.json.encode(with_image_parts(messages, part_by_url))
    except (TypeError, ValueError, RecursionError) as error:
        raise EpisodeFailed(Failure(f"{method}() gave what JSON cannot hold: {printable(str(error))[:200]}")) from None
    if len(encoded) > OBSERVATION_BYTES or too_deep([[copied := msgspec.json.decode(encoded)]]):
        raise EpisodeFailed(Failure(f"{method}() gave over {OBSERVATION_BYTES} bytes, or over {NESTING} levels"))
    return copied


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)
