"""An engine's workers, as its front end calls them."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from grpo_trainer.errors import UserError, decode_error
from grpo_trainer.wire.transfers import Checksums


class Workers:
    def __init__(self, call_each: Callable[[str, str], Awaitable[list[str]]]) -> None:
        """`call_each` runs `Worker.answer` in every worker."""
        self._call_each = call_each

    async def ask(self, method: str, *arguments: Any, reply_type: Any = None) -> list[Any]:
        answers = await self._call_each(method, msgspec.json.encode(arguments).decode())
        replies = [msgspec.json.decode(each) for each in answers]
        for reply in replies:
            if "error" in reply:
                raise decode_error(reply["error"])
        return [msgspec.convert(reply["value"], reply_type) for reply in replies]

    async def run_job(self, method: str, *arguments: Any) -> list[Checksums]:
        """If one worker fails, the others give up too."""
        await self.ask(method, *arguments)
        try:
            while None in (outcomes := await self.ask("outcome", reply_type=Checksums | None)):
                pass
        except UserError:
            await self.ask("leave")
            raise
        return outcomes
