"""Episodes in which the model calls tools, until it replies without a call."""

import asyncio
import inspect
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

import msgspec

from grpo_trainer.base.logs import NEWS
from grpo_trainer.base.pictures import is_picture
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.base import MultiTurnEnvironment
from grpo_trainer.envs.rollout import EpisodeFailed, Policy
from grpo_trainer.envs.task import Task
from grpo_trainer.envs.tools.toolbox import BadCall, Tool, load_tools, name_in
from grpo_trainer.envs.user_calls import TookTooLong, UserCalls
from grpo_trainer.errors import UserError, first_error
from grpo_trainer.grading.failures import FailureLog
from grpo_trainer.wire.episodes import Episode
from grpo_trainer.wire.images import as_url, is_image_part, part_by_url, source_of
from grpo_trainer.wire.problems import Messages, Problem

log = logging.getLogger(__name__)

Call = dict[str, Any]
Content = str | list[dict[str, Any]]
UNREADABLE = "unknown"
"""The tool's name in the answer to a call that could not be read."""
_GOES_TO_THE_MODEL = "the model gets that as the result, and others of this kind are not logged"


class ToolUse:
    """The rollout of --tools."""

    def __init__(self, options: TaskOptions, task: Task) -> None:
        if isinstance(task.environment, MultiTurnEnvironment):
            cause = f"{task.name} plays its own turns, which --tools would do instead"
            raise UserError(cause, "give the tools their problems by --data", code="flags_conflict")
        self._tools, self.max_turns = load_tools(options.tools), options.max_turns
        self.schemas = [each.schema for each in self._tools.values()]
        self._timeout_seconds = options.tool_timeout
        self._failures = FailureLog()
        self._has_told = False
        log.info("the tools are %s", ", ".join(self._tools), extra=NEWS)

    async def __call__(self, problem: Problem, policy: Policy) -> Episode:
        """A call of a tool that is only a schema ends the episode too, and is left to the graders."""
        await policy.begin(problem.messages)
        offered = [name_in(each) for each in problem.chat_template_kwargs.get("tools", self.schemas) or ()]
        final = [name for name in offered if not (name in self._tools and self._tools[name].function)]
        for turn in range(1, self.max_turns + 1):
            reply = await policy.respond_with_calls(with_group=turn == 1)
            calls = reply.message.get("tool_calls", [])
            if not (calls or reply.malformed) or policy.finish_reason == "length" or self._ends(calls, final):
                break
            if turn == self.max_turns or not await policy.observe(await self._answer(calls, reply.malformed, offered)):
                policy.finish_reason = "length"
                break
        episode = policy.episode()
        episode.completion = reply.message["content"]
        return episode

    def _ends(self, calls: list[Call], without_function: list[str]) -> bool:
        """True if a call is left to the graders. The first time, the log says so, since a function may be missing."""
        names = [name for each in calls if (name := each["function"]["name"]) in without_function]
        if names and not self._has_told:
            self._has_told = True
            log.info("the tool %s has no function in --tools, so its call ends the episode", names[0], extra=NEWS)
        return bool(names)

    async def _answer(self, calls: list[Call], malformed: str | None, offered: list[str]) -> Messages:
        """A message for each call. Plain functions run in the calls' order, and async ones then run at once."""
        if malformed:
            return [{"role": "tool", "name": UNREADABLE, "content": _error(f"The call is malformed: {malformed}")}]
        names = [each["function"]["name"] for each in calls]
        started = [await self._start(name, each, offered) for name, each in zip(names, calls, strict=True)]
        with first_error():
            async with asyncio.TaskGroup() as tasks:
                results = [tasks.create_task(self._finish(*each)) for each in zip(names, started, strict=True)]
        return [
            {"role": "tool", "name": name, "tool_call_id": call["id"], "content": result.result()}
            for name, call, result in zip(names, calls, results, strict=True)
        ]

    async def _start(self, name: str, call: Call, offered: list[str]) -> Content | Awaitable[Any]:
        """A plain function's result, or an async one's coroutine."""
        if name not in offered:
            return _error(f"There is no tool {name!r}. The tools are {', '.join(map(str, offered))}.")
        return await self._run(name, partial(_called, name, self._tools[name], call["function"]["arguments"]))

    async def _finish(self, name: str, started: Content | Awaitable[Any]) -> Content:
        return started if isinstance(started, str | list) else await self._run(name, partial(_awaited, started))

    async def _run(self, name: str, work: Callable[[], Any]) -> Any:
        """An exception becomes the result. Only a call that is late fails the episode, since it may still run."""
        with closing(UserCalls(self._timeout_seconds)) as calls:
            try:
                return await calls.call(name, work)
            except TookTooLong:
                raise
            except EpisodeFailed as error:
                self._failures.note(f"the tool {name}", error.failure, _GOES_TO_THE_MODEL)
                return _error(error.failure.cause)


def _called(name: str, tool: Tool, arguments: dict[str, Any]) -> Content | Awaitable[Any]:
    try:
        function = tool.bound(arguments)  # This runs users' code too, such as a dataclass's __post_init__.
    except BadCall as error:
        return _error(f"{name}: {error}")
    return result if inspect.isawaitable(result := function()) else _as_content(result)


async def _awaited(result: Awaitable[Any]) -> Content:
    return _as_content(await result)


def _as_content(result: Any) -> Content:
    """A result is a text, unless it is an image or holds one: Pillow's, or one of OpenAI's parts."""

    def part(item: Any) -> dict[str, Any]:
        if is_picture(item) or is_image_part(item):
            return part_by_url(item)
        is_text_part = isinstance(item, dict) and item.get("type") == "text" and "text" in item
        return {"type": "text", "text": _as_text(item["text"] if is_text_part else item)}

    items = result if isinstance(result, list | tuple) else [result]
    if isinstance(result, dict) and not is_image_part(result) and any(map(is_picture, result.values())):
        items = [each for name, value in result.items() for each in (f"{name}: ", value, "\n")][:-1]
    has_image = any(is_picture(each) or (is_image_part(each) and _is_whole(each)) for each in items)
    return list(map(part, items)) if has_image else _as_text(result)


def _is_whole(part: dict[str, Any]) -> bool:
    """A search's hit may have the type 'image' and a remote URL. That is only data."""
    return str(as_url(source_of(part))).startswith("data:")


def _as_text(result: Any) -> str:
    """A text as it is, and anything else as JSON. Half a character is spelt out, as it could not be sent."""
    if not isinstance(result, str):
        plain = result.decode(errors="backslashreplace") if isinstance(result, bytes) else _plain(result)
        result = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return result.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    try:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=lambda each: getattr(each, "tolist", each.__str__)())
    except TypeError:  # A key that JSON cannot hold.
        return str(value)


def _error(text: str) -> str:
    return json.dumps({"error": text}, ensure_ascii=False)
