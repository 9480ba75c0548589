"""Gives every kind of grader one shape: from some items to their grades. This runs in a worker."""

import asyncio
import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpo_trainer.errors import UserError
from grpo_trainer.grading.graders import BUILT_IN
from grpo_trainer.grading.specs import ENVIRONMENT, MODEL
from grpo_trainer.user_code import load_function, load_name, wanted_arguments
from grpo_trainer.wire.grading import Failure, Grade, Item
from grpo_trainer.wire.validation import LARGEST_NUMBER

_loop = asyncio.Runner()  # One for all calls, since a function may keep a client that is bound to it.


@dataclass(frozen=True)
class Grader:
    grade: Callable[[list[Item]], list[Grade]]
    batched: bool
    """Whether a group's items go together. Alone, an item that hangs takes no other with it."""


def load_grader(spec: str) -> Grader:
    if spec.startswith(MODEL):
        from grpo_trainer.grading.reward_model import RewardModel

        return Grader(RewardModel(spec.removeprefix(MODEL)).grade, batched=True)
    if spec.startswith(ENVIRONMENT):
        function = _method_of(load_name(spec.removeprefix(ENVIRONMENT), "--env", ())())
    else:
        function = BUILT_IN.get(spec) or load_function(spec, "--reward", BUILT_IN)
    if spec in ("gsm8k", "last_number", "math", "exact"):  # Also takes the imports out of the first deadline.
        scores = [function(completion=f"\\boxed{{{each}}}", answer="18") for each in (18, 17)]
        if scores != [1, 0]:
            raise UserError(
                f"The grader {spec} fails its self-test", "reinstall this package's dependencies", code="grader_broken"
            )
    parameters = inspect.signature(function).parameters
    if "completions" in parameters:
        return Grader(partial(_as_trl_calls_it, function), batched=True)
    if inspect.iscoroutinefunction(function):
        return Grader(lambda items: _loop.run(_concurrently(function, items)), batched=True)
    return Grader(lambda items: [_checked(partial(_call, function, item)) for item in items], batched=False)


def _method_of(environment: Any) -> Callable[..., Any]:
    from grpo_trainer.envs.base import Problem

    def reward(prompt: Any, completion: str, answer: Any, completion_ids: Any = None, **columns: Any) -> Any:
        return environment.reward(Problem(prompt, "" if answer is None else answer, columns), completion)

    return reward


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    result = function(**_arguments_for(function, arguments))
    return _loop.run(result) if inspect.iscoroutine(result) else result


def _arguments_for(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """A missing answer is None, since an empty one would be found in every completion."""
    wanted = wanted_arguments(function, offered | ({"answer": None} if offered.get("answer") == "" else {}))
    try:
        inspect.signature(function).bind(**wanted)
    except TypeError as error:
        raise TypeError(f"{error}; it can have {', '.join(offered)}") from None
    return wanted


async def _concurrently(function: Callable[..., Any], items: list[Item]) -> list[Grade]:
    async def call(item: Item) -> Any:
        return await function(**_arguments_for(function, item))

    tasks = [asyncio.create_task(call(item)) for item in items]
    await asyncio.wait(tasks)
    return [_checked(task.result) for task in tasks]


def _as_trl_calls_it(function: Callable[..., Any], items: list[Item]) -> list[Grade]:
    """With a list for each column; an answer to a chat is a list of one message; None means "does not apply"."""
    columns: dict[str, Any] = {name: [item.get(name) for item in items] for item in items for name in item}
    columns["prompts"], texts = columns.pop("prompt"), columns.pop("completion")
    columns["completions"] = [
        text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
        for prompt, text in zip(columns["prompts"], texts, strict=True)
    ]
    try:
        rewards = list(_call(function, {"trainer_state": None} | columns))
    except Exception as error:
        return [failure(error)] * len(items)
    if len(rewards) != len(items):
        return [Failure(f"it returned {len(rewards)} rewards for {len(items)} completions")] * len(items)
    return [0.0 if each is None else _number(each) for each in rewards]


def _checked(call: Callable[[], Any]) -> Grade:
    try:
        return _number(call())
    except Exception as error:
        return failure(error)


def _number(reward: Any) -> Grade:
    if hasattr(reward, "__float__") and getattr(reward, "ndim", 0) == 0 and abs(float(reward)) <= LARGEST_NUMBER:
        return float(reward)
    return Failure(f"it returned {reward!r:.60}; make it return a finite number for any text")


def failure(error: BaseException) -> Failure:
    return Failure(f"{type(error).__name__}: {error}"[:300], "".join(traceback.format_exception(error)))
