"""A route as plain data, so that one table serves under aiohttp and inside vLLM's FastAPI app."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from grpo_trainer.errors import Refused, UserError


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    request_type: Any = None
    """The type of the handler's one argument, read from the JSON body or else the query. None: no argument."""
    cancellable: bool = False
    """Whether the work stops when the caller hangs up. A change of state must not stop half-way."""

    async def answer(self, body: bytes, query: Mapping[str, str]) -> tuple[int, bytes]:
        """The status and JSON body of the reply."""
        try:
            work = self.handler(*self._arguments(body, query))
            return 200, msgspec.json.encode(await (work if self.cancellable else asyncio.shield(work)))
        except Refused as error:
            return error.status, error_body(str(error))
        except (UserError, msgspec.ValidationError) as error:
            return 422, error_body(str(error))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return 400, error_body(f"The body is not valid JSON: {error}")

    def _arguments(self, body: bytes, query: Mapping[str, str]) -> tuple[Any, ...]:
        if self.request_type is None:
            return ()
        if body:
            return (msgspec.json.decode(body, type=self.request_type),)
        return (msgspec.convert(dict(query), self.request_type, strict=False),)


def error_body(message: str) -> bytes:
    """In OpenAI's shape, which vLLM's own routes use too."""
    return msgspec.json.encode({"error": {"message": message}})
