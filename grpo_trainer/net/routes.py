"""A route as plain data, so that one table serves under aiohttp and inside vLLM's FastAPI app."""

import asyncio
import json
import math
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from grpo_trainer.errors import ExplainedError, Refused, Unsupported, UserError, is_unsupported
from grpo_trainer.wire.limits import BODY_BYTES

JSON = "application/json"
Write = Callable[[bytes], Awaitable[None]]
"""Sends a part of a reply, and returns once the caller has taken most of it."""
SEARCHED_BYTES = 2**23
"""Searching a larger body for the field that spoils it would hold up other requests. Its error names a byte."""
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Route:
    """One HTTP route, as data that aiohttp and vLLM's FastAPI can both mount."""

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    request_type: Any = None
    """The type of the handler's one argument, read from the JSON body or else the query. None: no argument.

    With `bytes`, the handler decodes the body itself, and msgspec's errors are answered as usual.
    """
    cancellable: bool = False
    """Whether the work stops when the caller hangs up. A change of state must not stop half-way."""
    lenient: bool = False
    """Whether 1.0 may stand for 1, and "1" for a number, as Atropos's server allows."""
    content_type: str = JSON
    streams: bool = False
    """Whether the handler also gets a `Write`. What it returns then ends the reply. Only aiohttp serves these."""

    async def answer(self, body: bytes, query: Mapping[str, str], write: Write | None = None) -> tuple[int, bytes]:
        """The status and body of the reply: JSON, unless the handler returns plain text."""
        try:
            work = self.handler(*self._arguments(body, query), *([write] if self.streams else []))
            reply = await (work if self.cancellable else _to_the_end(work))
            return 200, reply.encode() if isinstance(reply, str) else msgspec.json.encode(reply)
        except Refused as error:
            return error.status, error_body(error)
        except UserError as error:
            return Unsupported.STATUS if is_unsupported(error) else 422, error_body(error)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            refusal = unreadable(error, body)
            return refusal.status, error_body(refusal)

    def _arguments(self, body: bytes, query: Mapping[str, str]) -> tuple[Any, ...]:
        if self.request_type is None:
            return ()
        if self.request_type is bytes:
            return (body or b"{}",)  # So that the error for no body names what is missing.
        if body:
            return (msgspec.json.decode(body, type=self.request_type, strict=not self.lenient),)
        return (msgspec.convert(dict(query), self.request_type, strict=False),)


def _to_the_end(work: Awaitable[Any]) -> Awaitable[Any]:
    """A refusal whose caller has hung up would be logged as a crash."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return asyncio.shield(task)


def _unsendable(body: bytes) -> tuple[str, str] | None:
    """Python's json writes NaN, Infinity and half an emoji, which we cannot read. Find the field, and the remedy."""

    def search(value: Any, path: str) -> Iterator[tuple[str, str]]:
        if isinstance(value, float) and not math.isfinite(value):
            yield f"{path} is not finite", "send only finite numbers"
        elif isinstance(value, str) and _SURROGATE.search(value):
            yield f"{path} holds half of a character, as when an emoji is cut in two", "remove or replace it"
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from search(key, f"A key of {path}")
                yield from search(item, f"{path}.{key:.60}")
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from search(item, f"{path}[{index}]")

    try:
        return next(search(json.loads(body), "$"), None) if len(body) <= SEARCHED_BYTES else None
    except (ValueError, RecursionError):
        return None


def error_body(error: ExplainedError) -> bytes:
    """An error in OpenAI's shape, which vLLM's own routes use too, with its code, cause and remedy."""
    return msgspec.json.encode({"error": {"message": str(error), **error.fields()}})


def too_large() -> Refused:
    return Refused(413, f"The body is over {BODY_BYTES} bytes", "send less at a time", code="over_limit")


def unreadable(error: Exception, body: bytes) -> Refused:
    """The reply to a body that could not be read."""
    if isinstance(error, msgspec.ValidationError):
        return Refused(422, str(error), code="request_invalid")
    if isinstance(error, RecursionError):
        return Refused(400, "The body is nested too deeply.", code="over_limit")
    if found := _unsendable(body):
        return Refused(422, *found, code="request_invalid")
    return Refused(400, f"The body is not valid JSON: {error}", code="request_invalid")
