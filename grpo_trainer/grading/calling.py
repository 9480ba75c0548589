"""Calls a reward function as it expects: for one completion, for a group as TRL does, or as verl does."""

import asyncio
import inspect
import re
from collections.abc import Callable, Mapping
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any

import msgspec
from msgspec import Struct

from grpo_trainer.base.logs import printable
from grpo_trainer.base.pictures import decoded
from grpo_trainer.base.user_code import wanted_arguments
from grpo_trainer.errors import UserError
from grpo_trainer.grading.failures import as_reward, failure_from, in_brief, no_reward
from grpo_trainer.wire.grading import Failure, Grade, Graded, Item, ScoreRequest
from grpo_trainer.wire.images import Image
from grpo_trainer.wire.limits import too_deep
from grpo_trainer.wire.problems import Messages

LONGEST_NOTE = 10_000
MOST_METRICS = 100

_loop = asyncio.Runner()  # One for all calls, since a function may keep a client that is bound to it.


class Convention(Struct, frozen=True):
    """How a function is called. The trial at the start settles what its signature leaves open."""

    batched: bool = False
    """As TRL calls it, with a list for each argument."""
    as_chat: bool = False
    """True if a plain prompt and its completion come as messages too."""
    typed_numbers: bool = False
    typed_objects: bool = False
    """Whether a reference answer that is a number, or a list or an object, keeps its type. Else it comes as text."""


class Signature(Struct):
    """What a function's signature tells of it."""

    shapes: list[Convention]
    """The ways in which it might be called, the likeliest first."""
    parameters: list[str] = []
    takes_any: bool = False
    """True if it has `**kwargs`."""
    names_answer: bool = False
    """True if it asks for the reference answer, and does not say of which type."""
    concurrent: bool = False
    """True for an async function of one completion, whose calls for a group run at once."""


class RewardFunction:
    """A user's function, or a built-in one."""

    def __init__(self, function: Callable[..., Any], timeout_seconds: float, may_abstain: bool = False) -> None:
        """Unless `may_abstain`, None for one completion is a failure, as it mostly comes of a forgotten return."""
        self._function, self._timeout_seconds, self._may_abstain = function, timeout_seconds, may_abstain
        self.signature = _signature_of(function)
        self._is_verls = "solution_str" in self.signature.parameters

    def grade(self, request: ScoreRequest, convention: Convention) -> Graded:
        """Whatever the function does, this returns."""
        graded, items = Graded([]), [_with_answer(item, request.typed_answer, convention) for item in request.items]
        # Only by name, since **kwargs may be taken for the row's columns. A column of that name stands.
        if "transcript" in self.signature.parameters:
            items = [{"transcript": request.transcript(at)} | item for at, item in enumerate(items)]
        if "max_new_tokens" in self.signature.parameters and request.max_new_tokens:
            items = [{"max_new_tokens": request.max_new_tokens} | item for item in items]
        if request.images and (self.signature.takes_any or {"image", "images"} & {*self.signature.parameters}):
            try:
                pictures = [decoded(Image.parse(url).content) for url in request.images]
            except UserError as error:
                return Graded([Failure(error.cause)] * len(items))
            seen = {"image": pictures[0], "images": pictures}
            items = [item | {name: item.get(name) or each for name, each in seen.items()} for item in items]
        if "_image_urls" in self.signature.parameters:  # For the problem that an environment's reward is given.
            items = [item | {"_image_urls": request.images} for item in items]
        if convention.batched:
            graded.grades = self._grade_batch(items, request, convention, graded)
        elif self.signature.concurrent:
            graded.grades = _loop.run(self._grade_at_once(items, graded))
        else:
            graded.grades = [self._grade_one(item, graded) for item in items]
        return graded

    def _grade_one(self, item: Item, graded: Graded) -> Grade:
        try:
            return self._grade_of(_awaited(self._call(self._offered(item))), graded)
        except BaseException as error:  # sys.exit too. No signal reaches a worker but the one that kills it.
            return failure_from(error)

    async def _grade_at_once(self, items: list[Item], graded: Graded) -> list[Grade]:
        async def grade(item: Item) -> Grade:
            deadline = asyncio.timeout(self._timeout_seconds)
            try:
                async with deadline:
                    return self._grade_of(await self._call(self._offered(item)), graded)
            except BaseException as error:
                return timed_out(self._timeout_seconds) if deadline.expired() else failure_from(error)

        return await asyncio.gather(*map(grade, items))

    def _offered(self, item: Item) -> dict[str, Any]:
        if not self._is_verls:
            return item
        named = {"solution_str": item["completion"], "ground_truth": item["answer"]}
        return {"data_source": None, "extra_info": None} | item | named

    def _grade_of(self, result: Any, graded: Graded) -> Grade:
        if self._is_verls and isinstance(result, Mapping) and "score" in result:
            for name, value in result.items():
                if name != "score" and as_reward(value) is not None:
                    _log_metric(graded, name, value)
            result = result["score"]
        return None if result is None and self._may_abstain else _checked(result)

    def _grade_batch(
        self, items: list[Item], request: ScoreRequest, convention: Convention, graded: Graded
    ) -> list[Grade]:
        offered: dict[str, Any] = {name: [item.get(name) for item in items] for item in items for name in item}
        prompts, texts = offered.pop("prompt"), offered.pop("completion")
        if convention.as_chat:
            prompts = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
        offered |= {
            "prompts": prompts,
            "completions": [
                text if isinstance(prompt, str) else _as_messages(text, prompt, transcript)
                for prompt, text, transcript in zip(
                    prompts, texts, chain(request.transcripts, repeat([])), strict=False
                )
            ],
            "trainer_state": SimpleNamespace(global_step=request.step, max_steps=request.max_steps),
            "log_metric": lambda name, value: _log_metric(graded, name, value),
            "log_extra": lambda column, values: _log_extra(graded, column, values, len(items)),
        }
        try:
            rewards = list(_awaited(self._call(offered)))
        except BaseException as error:
            return [failure_from(error)] * len(items)
        if len(rewards) != len(items):
            return [Failure(f"it returned a wrong number of rewards: {len(rewards)} for {len(items)}")] * len(items)
        return [None if each is None else _checked(each) for each in rewards]

    def _call(self, offered: dict[str, Any]) -> Any:
        wanted = wanted_arguments(self._function, offered)
        try:
            inspect.signature(self._function).bind(**wanted)
        except TypeError as error:
            raise TypeError(f"{error}; it can have {', '.join(offered)}") from None
        return self._function(**wanted)


def timed_out(seconds: float) -> Failure:
    return Failure(f"it took over --grader-timeout, {seconds:g} s")


def _signature_of(function: Callable[..., Any]) -> Signature:
    found = inspect.signature(function).parameters
    named = [name for name, each in found.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    is_verls = "solution_str" in named
    answer = found.get("ground_truth" if is_verls else "answer")
    annotation = "" if answer is None or answer.annotation is answer.empty else str(answer.annotation)
    typed = {
        "typed_numbers": bool(re.search(r"\b(int|float|bool)\b", annotation)),
        "typed_objects": not re.fullmatch(r"[\w.]+\[str( \| None)?\]", annotation),
    }
    batched = [Convention(batched=True, as_chat=as_chat, **typed) for as_chat in (False, True)]
    if is_verls:
        shapes = [Convention(**typed)]
    elif "completions" in named:
        shapes = batched
    else:
        shapes = [Convention(), *(() if "completion" in named else batched)]
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())
    return Signature(
        shapes,
        named,
        takes_any=any(each.kind is each.VAR_KEYWORD for each in found.values()),
        names_answer=(answer is not None or "answer" in constants)
        and not re.search(r"\b(str|int|float|bool|dict)\b", annotation),
        concurrent=inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__),
    )


def _with_answer(item: Item, typed: Any, convention: Convention) -> Item:
    """A missing answer is None, since an empty one would be found in every completion."""
    keeps_type = convention.typed_objects if isinstance(typed, list | dict) else convention.typed_numbers
    answer = typed if typed is not None and keeps_type else item["answer"]
    return item | {"answer": None if answer == "" else answer}


def _as_messages(completion: str, prompt: Messages, transcript: Messages) -> Messages:
    """A completion as TRL has it: where tools were called, that is all the messages after the prompt."""
    if transcript and transcript[-1].get("content") == completion:  # Else an agent has given a text of its own.
        replies = [at for at, each in enumerate(transcript) if each.get("role") == "assistant"]
        written = replies[sum(each.get("role") == "assistant" for each in prompt) :]
        if any(transcript[at].get("tool_calls") for at in written):
            return transcript[written[0] :]
    return [{"role": "assistant", "content": completion}]


def _awaited(result: Any) -> Any:
    return _loop.run(result) if inspect.iscoroutine(result) else result


def _checked(result: Any) -> Grade:
    return no_reward("it returned", result) if (reward := as_reward(result)) is None else reward


def _log_metric(graded: Graded, name: Any, value: Any) -> None:
    """A value that is not finite has no place in a mean, and is no reason to fail a reward."""
    name = printable(str(name)[:100])
    if (number := as_reward(value)) is not None and (name in graded.metrics or len(graded.metrics) < MOST_METRICS):
        graded.metrics.setdefault(name, []).append(number)


def _log_extra(graded: Graded, column: Any, values: Any, count: int) -> None:
    """TRL lets a function give a column's values in several calls."""
    name = printable(str(column)[:100])
    open_places = (at for at in range(count) if name not in graded.logged.get(at, ()))
    for at, value in zip(open_places, values, strict=False):
        graded.logged.setdefault(at, {})[name] = _as_json(value)


def _as_json(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    try:
        if len(text := msgspec.json.encode(value)) <= LONGEST_NOTE and not too_deep([[value]]):
            return msgspec.json.decode(text)
    except (TypeError, ValueError, RecursionError):
        pass
    return printable(value[:LONGEST_NOTE]) if isinstance(value, str) else in_brief(value)
