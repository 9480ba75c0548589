"""Calls users' code inside the environment's process, so that whatever the code does costs only its episode."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from grpo_trainer.base.signals import is_stop
from grpo_trainer.base.threads import in_background
from grpo_trainer.envs.rollout import EpisodeFailed
from grpo_trainer.grading.failures import failure_from
from grpo_trainer.wire.grading import Failure

_in_user_code: ContextVar[bool] = ContextVar("in_user_code", default=False)


class TookTooLong(EpisodeFailed):
    """A call has passed its deadline, and may still be running."""


class UserCalls:
    """One episode's calls, made one after another. Close it at the episode's end.

    A plain function runs on a thread, so that heartbeats go on. Async ones share a task of their own: what they
    cancel is then never ours, and one call may leave a cancel scope that an earlier call has entered.
    """

    def __init__(self, timeout_seconds: float, flag: str = "--tool-timeout") -> None:
        self._timeout_seconds, self._flag = timeout_seconds, flag
        self._jobs: asyncio.Queue[tuple[Callable[[], Any], asyncio.Future[Any]]] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._is_closed = False

    async def call(self, name: str, function: Callable[[], Any]) -> Any:
        """Return the function's result, or raise EpisodeFailed. A call that is late is abandoned, not awaited."""
        if inspect.iscoroutinefunction(function):
            self._task = self._task or asyncio.create_task(self._serve())
            self._jobs.put_nowait((function, outcome := asyncio.get_running_loop().create_future()))
            awaited = [outcome, self._task]
        else:
            awaited = [outcome := asyncio.wrap_future(in_background(lambda: _outcome_of(function)))]
        ended, _ = await asyncio.wait(awaited, timeout=self._timeout_seconds, return_when=asyncio.FIRST_COMPLETED)
        if not ended:
            raise TookTooLong(Failure(f"{name}() took over {self._flag}, {self._timeout_seconds:g} s"))
        if not outcome.done():
            raise EpisodeFailed(Failure(f"its task was cancelled before {name}() could run"))
        if isinstance(result := outcome.result(), EpisodeFailed):
            raise result
        return result

    def close(self) -> None:
        """Cancel an async call that is still running."""
        self._is_closed = True
        if self._task:
            self._task.cancel()

    async def _serve(self) -> None:
        asyncio.get_running_loop().set_task_factory(_new_task)
        _in_user_code.set(True)
        while not self._is_closed:
            function, outcome = await self._jobs.get()
            try:
                outcome.set_result(await function())
            except BaseException as error:  # A model's code may well call sys.exit.
                if is_stop(error) or isinstance(error, GeneratorExit):
                    raise
                outcome.set_result(EpisodeFailed(failure_from(error)))
                if isinstance(error, asyncio.CancelledError):
                    return


def _outcome_of(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except BaseException as error:  # A future cannot carry every kind.
        return EpisodeFailed(failure_from(error))


def _new_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """asyncio lets an exit in any task end the whole loop. In a task that users' code starts, it becomes an error."""
    if not _in_user_code.get():
        return asyncio.Task(work, loop=loop, **options)
    task = asyncio.Task(_without_exit(work), loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # One that is cancelled at once has never been awaited.
    return task


async def _without_exit(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:
        if is_stop(error):
            raise
        raise RuntimeError(f"a task raised {failure_from(error).cause}") from error
