"""A reward service's hiccups cost time, and its bad rewards cost their items."""

import asyncio
import time
from contextlib import asynccontextmanager
from email.utils import formatdate

import pytest
from aiohttp import web

from grpo_trainer.config.tasks import GraderOptions
from grpo_trainer.grading import remote
from grpo_trainer.net.async_client import open_session
from grpo_trainer.wire.grading import Failure, ScoreRequest
from tests.support.environments import noise
from tests.support.judge import Judge

pytestmark = pytest.mark.anyio
REQUEST = ScoreRequest([{"completion": each} for each in "abc"])
RIGHT = [noise(each) for each in "abc"]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    for name in ("RETRY_SECONDS", "OUTAGE_SECONDS", "FAULT_SECONDS"):
        monkeypatch.setattr(remote, name, getattr(remote, name) / 100)


@asynccontextmanager
async def grader_of(judge, **flags):
    async with judge.serving() as url, open_session() as session:
        grader = remote.RemoteGrader(session, url, GraderOptions(**flags))

        async def grades():
            return ["failed" if isinstance(each, Failure) else each for each in (await grader.grade(REQUEST)).grades]

        yield grades


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "hang up"])
async def test_a_passing_fault_is_tried_again(fault):
    async with grader_of(judge := Judge(lambda number, _: fault if number <= 3 else None)) as grades:
        assert (await grades(), len(judge.times)) == (RIGHT, 4)


@pytest.mark.parametrize("header", [lambda: "0.4", lambda: formatdate(time.time() + 1.5, usegmt=True)])
async def test_no_request_is_sent_before_retry_after(header):
    judge = Judge(
        lambda number, _: web.Response(status=429, headers={"Retry-After": header()}) if number == 1 else None
    )
    async with grader_of(judge) as grades:
        first = asyncio.create_task(grades())
        await asyncio.sleep(0.2)
        assert await asyncio.gather(first, grades()) == [RIGHT] * 2
    assert judge.times[1] - judge.times[0] >= 0.4


@pytest.mark.parametrize(
    "bad", [float("nan"), float("inf"), 1e10, 10**400, None, "1", [1]], ids=lambda each: f"{each}"[:9]
)
async def test_a_bad_reward_fails_its_item_alone(bad):
    async with grader_of(Judge(lambda *_: [1, bad, True])) as grades:
        assert await grades() == [1, "failed", 1]


@pytest.mark.parametrize("status", [422, 500])
async def test_an_item_that_fails_its_request_is_found(status):
    async with grader_of(Judge(lambda _, items: status if {"completion": "b"} in items else None)) as grades:
        assert await grades() == [RIGHT[0], "failed", RIGHT[2]]


@pytest.mark.parametrize("reply", [lambda: 404, lambda: 502, lambda: web.Response(text="<html>")])
async def test_a_lasting_fault_fails_the_items_and_raises_nothing(reply):
    async with grader_of(Judge(lambda *_: reply())) as grades:
        assert await grades() == ["failed"] * 3


@pytest.mark.parametrize(
    "reply",
    [
        lambda: 404,
        lambda: web.Response(text="<html>"),
        lambda: web.Response(status=429, headers={"Retry-After": f"Mon, 01 Jan {'9' * 30} 00:00:00 GMT"}),
    ],
)
async def test_a_gateways_page_is_outwaited_once_the_service_has_worked(reply):
    async with grader_of(Judge(lambda number, _: reply() if number in (2, 3) else None)) as grades:
        assert [await grades(), await grades()] == [RIGHT] * 2


async def test_requests_are_few_at_a_time_and_their_wait_counts_towards_no_deadline():
    """The service takes them one by one, so those in flight alone take longer than the deadline."""
    judge = Judge(lambda *_: None, seconds=0.05, workers=1)
    async with grader_of(judge, grader_workers=30, grader_timeout=0.1) as grades:
        assert await asyncio.gather(*(grades() for _ in range(40))) == [RIGHT] * 40
    assert (judge.most_at_once, len(judge.times)) == (30, 40)
