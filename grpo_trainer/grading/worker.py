"""A grading process. It gives every kind of grader one shape, and grades on its main thread, where signals work."""

import asyncio
import inspect
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from grpo_trainer.base.processes import signal_when_parent_dies
from grpo_trainer.base.user_code import load_function, load_name, wanted_arguments
from grpo_trainer.errors import UserError
from grpo_trainer.grading.graders import BUILT_IN
from grpo_trainer.grading.specs import ENVIRONMENT, MODEL
from grpo_trainer.wire.atropos import LARGEST_NUMBER
from grpo_trainer.wire.grading import Failure, Grade, Item
from grpo_trainer.wire.problems import Problem

_loop = asyncio.Runner()  # One for all calls, since a function may keep a client that is bound to it.


@dataclass(frozen=True)
class Grader:
    """Any kind of grader, in one shape."""

    grade: Callable[[list[Item]], list[Grade]]
    batched: bool
    """Whether a group's items go together. Alone, an item that hangs takes no other with it."""


def load_grader(spec: str, trust_remote_code: bool = False) -> Grader:
    if spec.startswith(MODEL):
        from grpo_trainer.grading.reward_model import RewardModel

        return Grader(RewardModel(spec.removeprefix(MODEL), trust_remote_code).grade, batched=True)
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


def main(specs: list[str], trust_remote_code: bool) -> None:
    signal_when_parent_dies(signal.SIGKILL)  # A grader that hangs would never see its pipe close.
    _start_undertaker()
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeouts are off.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a grader prints goes to the log.

    def reply(value: Any) -> None:
        replies.write(msgspec.json.encode(value) + b"\n")
        replies.flush()

    try:
        graders = {spec: load_grader(spec, trust_remote_code) for spec in specs}
    except Exception as error:
        return reply(Failure(str(error)) if isinstance(error, UserError) else failure(error))
    reply([spec for spec, grader in graders.items() if grader.batched])
    for line in requests:
        spec, items = msgspec.json.decode(line, type=tuple[str, list[Item]])
        try:
            reply(graders[spec].grade(items))
        except Exception as error:
            reply([failure(error)] * len(items))


def _start_undertaker() -> None:
    """A child that ends our process group, and so all that a grader started, however this process ends."""
    worker = os.getpid()
    if os.fork() == 0:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        signal_when_parent_dies(signal.SIGUSR1)
        while os.getppid() == worker:
            signal.sigwait([signal.SIGUSR1])
        os.killpg(worker, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[2:], trust_remote_code=sys.argv[1] == "True")
