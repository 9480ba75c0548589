"""Graders behind a URL, asked as any remote API should be: a few requests at a time, with retries and a deadline."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any, NamedTuple

import aiohttp
import msgspec

from grpo_trainer.config.tasks import GraderOptions
from grpo_trainer.grading.failures import LONGEST_CAUSE, LONGEST_TRACEBACK, as_reward, in_brief, no_reward
from grpo_trainer.grading.pool import joined
from grpo_trainer.net.replies import request_headers
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting, cause_of
from grpo_trainer.wire.grading import Failure, Grade, Graded, ScoreReply, ScoreRequest
from grpo_trainer.wire.limits import BODY_BYTES, too_deep

DEADLINE_IN_TIMEOUTS = 10
"""A request has several items, and the service may have other callers."""
OUTAGE_SECONDS = 60.0
"""For how long a request is tried again while the service is overloaded or unreachable behind a proxy."""
FAULT_SECONDS = 4.0
"""The same for a 500, which is as often caused by an item as by an outage."""
LONGEST_BACKOFF_SECONDS = 8.0
LONGEST_RETRY_AFTER_SECONDS = 600.0


class Setback(NamedTuple):
    """A try that gave no rewards."""

    cause: str
    patience_seconds: float = 0.0
    """Until how long after its first setback the request is tried again."""
    may_be_an_items: bool = False


class Question(NamedTuple):
    """A request's body, and what reads the reply to it."""

    body: bytes
    read: Callable[[bytearray], Graded | Setback]


class RemoteGrader:
    """A service's `POST /score`. A subclass asks another route, in other words."""

    ROUTE = "/score"
    TITLE = "the reward service"
    UNAUTHORISED = "the service refuses this role's token, or the lack of one; give both the same GRPO_TOKEN"
    NOT_FOUND = "check its URL"

    def __init__(
        self, session: aiohttp.ClientSession, url: str, options: GraderOptions, proxy: str | None = None
    ) -> None:
        self._session, self._url, self._proxy = session, url.rstrip("/").removesuffix(self.ROUTE), proxy
        self._slots = asyncio.Semaphore(options.grader_workers)
        self._deadline_seconds = DEADLINE_IN_TIMEOUTS * options.grader_timeout
        self._deadlines: list[asyncio.Timeout] = []
        self._quiet_until = 0.0
        self._has_worked = False
        self._waiting = Waiting()

    async def grade(self, request: ScoreRequest) -> Graded:
        """Where one item may have failed the request, each is sent alone."""
        async with self._slots:  # It is kept through the backoff, which would else only let the next request in.
            result = await self._try_patiently(request)
        if isinstance(result, Graded):
            self._has_worked = True
            return result
        if result.may_be_an_items and (size := len(request.items)) > 1:
            self.note_split(result.cause)
            return joined(await asyncio.gather(*(self.grade(request.only([at])) for at in range(size))))
        return Graded([Failure(result.cause)] * len(request.items))

    def question(self, request: ScoreRequest) -> Question:
        """What to send for these items."""
        return Question(msgspec.json.encode(request), lambda content: _read(content, len(request.items)))

    def note_split(self, cause: str) -> None:
        """Called when a request has failed whole, before its items are sent alone."""

    def headers(self) -> dict[str, str]:
        return request_headers()

    def quoted(self, refusal: bytearray) -> str:
        """The body of an HTTP error, as a failure may show it."""
        return refusal[:LONGEST_CAUSE].decode(errors="replace")

    async def _try_patiently(self, request: ScoreRequest) -> Graded | Setback:
        question, waited_seconds = self.question(request), 0.0
        for tries in count():
            while (quiet_seconds := self._quiet_until - time.monotonic()) > 0:
                await asyncio.sleep(quiet_seconds)
            result = await self._try(question)
            if isinstance(result, Graded) or waited_seconds >= result.patience_seconds:
                break
            self._waiting.say(f"{self.TITLE} at {self._url} ({result.cause})")
            backoff = min(RETRY_SECONDS * 2 ** min(tries, 10), LONGEST_BACKOFF_SECONDS) * random.uniform(0.5, 1)
            await asyncio.sleep(seconds := max(backoff, self._quiet_until - time.monotonic()))
            waited_seconds += seconds * (result.patience_seconds < float("inf"))
        return result

    async def _try(self, question: Question) -> Graded | Setback:
        try:
            async with (
                self._deadline(),
                self._session.post(
                    self._url + self.ROUTE, data=question.body, headers=self.headers(), proxy=self._proxy
                ) as reply,
            ):
                content = bytearray()
                async for chunk in reply.content.iter_any():
                    content += chunk
                    if len(content) > BODY_BYTES:
                        return Setback(f"the reply is over {BODY_BYTES} bytes", may_be_an_items=True)
        except aiohttp.ClientHttpProxyError as error:  # Its own text has the proxy's URL, and so its password.
            return Setback(f"the proxy answered HTTP {error.status}", OUTAGE_SECONDS * (error.status >= 500))
        except aiohttp.ClientProxyConnectionError as error:
            return Setback(f"the proxy is not up: {cause_of(error)}", float("inf"))
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            return Setback(f"it is not up: {cause_of(error)}", float("inf"))
        except aiohttp.ClientError as error:
            return Setback(f"the connection was lost: {cause_of(error)}", OUTAGE_SECONDS)
        except TimeoutError:
            return Setback(f"the service took over {self._deadline_seconds:g} s", may_be_an_items=True)
        # A gateway that has lost its service answers so. Where none has ever answered, the URL is more likely wrong.
        if self._has_worked and (reply.status == 404 or (reply.status < 300 and content.lstrip()[:1] != b"{")):
            return Setback(f"something else answered HTTP {reply.status}: {in_brief(content[:80])}", OUTAGE_SECONDS)
        if reply.status < 300:
            return question.read(content)
        self._quiet_until = max(self._quiet_until, time.monotonic() + _retry_after(reply.headers.get("Retry-After")))
        if reply.status == 404:
            return Setback(f"{self._url}{self.ROUTE} answered HTTP 404: {self.quoted(content)}; {self.NOT_FOUND}")
        return Setback(self.UNAUTHORISED) if reply.status == 401 else _setback_of(reply.status, self.quoted(content))

    @asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        """A request may wait in the service behind our earlier ones, so its time begins anew when one is answered."""
        async with asyncio.timeout(self._deadline_seconds) as own:
            self._deadlines.append(own)
            try:
                yield
                for later in self._deadlines[self._deadlines.index(own) + 1 :]:
                    if not later.expired():
                        later.reschedule(asyncio.get_running_loop().time() + self._deadline_seconds)
            finally:
                self._deadlines.remove(own)


def _setback_of(status: int, said: str) -> Setback:
    cause = f"the service answered HTTP {status}: {said}"
    if status == 503:
        return Setback(cause, float("inf"))
    if status == 500:
        return Setback(cause, FAULT_SECONDS, may_be_an_items=True)
    if status in (408, 429) or status > 501:
        return Setback(cause, OUTAGE_SECONDS)
    return Setback(cause, may_be_an_items=status in (400, 413, 422))


def _retry_after(header: str | None) -> float:
    """The header holds seconds, or a date."""
    try:
        is_date = header and not header[0].isdigit()
        seconds = parsedate_to_datetime(header or "").timestamp() - time.time() if is_date else float(header or 0)
    except (ValueError, OverflowError):
        return 0.0
    return min(seconds, LONGEST_RETRY_AFTER_SECONDS)


def _read(content: bytearray, size: int) -> Graded | Setback:
    """Python's own reader is used, since it takes the NaN that Python writes, which must fail its item alone."""
    try:
        fields = json.loads(content, parse_int=_integer)
        rewards = list(fields["rewards"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return Setback(f"the service sent no list of rewards: {in_brief(bytes(content[:80]))}")
    if len(rewards) != size:
        return Setback(f"the service sent a wrong number of rewards: {len(rewards)} for {size}", may_be_an_items=True)
    notes = _notes_in(fields)

    def grade(at: int, value: Any) -> Grade:
        if (error := notes.errors.get(at)) and value is None:
            return Failure(error.cause[:LONGEST_CAUSE], error.traceback[-LONGEST_TRACEBACK:])
        reward = as_reward(value)
        return None if at in notes.unscored else no_reward("the service sent", value) if reward is None else reward

    logged = {at: each for at, each in notes.logged.items() if 0 <= at < size and not too_deep([each])}
    metrics = {name: [each for each in values if as_reward(each) is not None] for name, values in notes.metrics.items()}
    return Graded([grade(at, each) for at, each in enumerate(rewards)], logged, {k: v for k, v in metrics.items() if v})


def _integer(digits: str) -> int | float:
    """Python refuses to make an integer of thousands of digits."""
    return int(digits) if len(digits) < 19 else float(digits)


def _notes_in(fields: dict[str, Any]) -> ScoreReply:
    """What grpo-reward says beside the rewards. Another service may use the same names for other things."""
    try:
        return msgspec.json.decode(msgspec.json.encode(fields | {"rewards": []}), type=ScoreReply)
    except (ValueError, RecursionError):
        return ScoreReply([])
