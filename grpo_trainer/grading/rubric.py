"""A weighted sum of graders, wherever each runs."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from grpo_trainer.config.tasks import GraderOptions
from grpo_trainer.errors import GraderBroken, Refused, UserError
from grpo_trainer.grading.pool import Pool
from grpo_trainer.grading.specs import MODEL, is_url, label, require_grader
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.wire.grading import Failure, Grade, Item, ScoreReply, ScoreRequest

log = logging.getLogger(__name__)

FAILURES_IN_A_ROW = 64
SERVICE_PATIENCE = 10
"""In timeouts, as a service has a queue before its own deadline."""


class Grading(Protocol):
    async def __call__(self, items: list[Item]) -> list[Grade]: ...


@dataclass(frozen=True)
class Part:
    weight: float
    grade: Grading


@dataclass(frozen=True)
class Scores:
    totals: list[float]
    parts: dict[str, list[float]]
    """Before their weights."""
    failures: dict[int, Failure]


class Rubric:
    def __init__(self, parts: dict[str, Part]) -> None:
        self._parts = parts
        self._in_a_row: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._last_failure: dict[str, Failure] = {}

    async def score(self, items: list[Item], relative: bool = False) -> Scores:
        """A grader that fails gives 0; or if `relative`, the worst of that and the others' scores, so it cannot win."""
        parts: dict[str, list[float]] = {}
        failures: dict[int, Failure] = {}
        for name, grades in (await self._grades(items)).items():
            others = [each for each in grades if relative and not isinstance(each, Failure)]
            worst = (max if self._parts[name].weight < 0 else min)([0.0, *others])
            parts[name] = [worst if isinstance(each, Failure) else each for each in grades]
            failures |= {at: each for at, each in enumerate(grades) if isinstance(each, Failure)}
            self._count(name, grades)
        totals = [sum(self._parts[name].weight * each[at] for name, each in parts.items()) for at in range(len(items))]
        return Scores(totals, parts, failures)

    async def self_test(self, items: list[Item]) -> None:
        for name, grades in (await self._grades(items)).items():
            if isinstance(first := grades[0], Failure) and all(isinstance(each, Failure) for each in grades):
                raise _broken(name, f"its self-test, on answers such as {items[0]['completion'][:40]!r}", first)

    def require_working(self) -> None:
        for name, count in self._in_a_row.items():
            if count >= FAILURES_IN_A_ROW:
                raise _broken(name, f"{count} answers in a row", self._last_failure[name])

    async def _grades(self, items: list[Item]) -> dict[str, list[Grade]]:
        return dict(
            zip(self._parts, await asyncio.gather(*(each.grade(items) for each in self._parts.values())), strict=True)
        )

    def _count(self, name: str, grades: list[Grade]) -> None:
        for grade in grades:
            if not isinstance(grade, Failure):
                self._in_a_row[name] = 0
                continue
            self._in_a_row[name] += 1
            self._failed[name] += 1
            self._last_failure[name] = grade
            if (count := self._failed[name]).bit_count() == 1:  # Ever more seldom.
                trace = f"\n{grade.traceback}" if count == 1 else ""
                log.warning("the grader %s has failed on %d answer(s): %s%s", name, count, grade.cause, trace.rstrip())


@asynccontextmanager
async def open_rubric(weights: dict[str, float], options: GraderOptions) -> AsyncIterator[Rubric]:
    """`weights` has each grader under the name that --reward gives it."""
    for spec in weights:
        require_grader(spec)
    functions = [spec for spec in weights if not (is_url(spec) or spec.startswith(MODEL))]
    pools = [(functions, options.grader_workers)] + [([spec], 1) for spec in weights if spec.startswith(MODEL)]
    gradings: dict[str, Grading] = {}
    async with AsyncExitStack() as held:
        for specs, size in pools:
            if specs:
                held.push_async_callback((pool := Pool(specs, size, options.grader_timeout)).close)
                await pool.start()
                gradings |= {spec: partial(pool.grade, spec) for spec in specs}
        session = await held.enter_async_context(open_session())
        for url in filter(is_url, weights):
            service = AsyncClient(session, "the reward service", url.rstrip("/").removesuffix("/score"))
            gradings[url] = partial(_ask_service, service, SERVICE_PATIENCE * options.grader_timeout)
        parts: dict[str, Part] = {}
        for spec, weight in weights.items():
            name = f"{label(spec)}_{len(parts) + 1}" if label(spec) in parts else label(spec)
            parts[name] = Part(weight, gradings[spec])
        yield Rubric(parts)


async def _ask_service(service: AsyncClient, timeout_seconds: float, items: list[Item]) -> list[Grade]:
    try:
        reply: ScoreReply = await service.call("POST", "/score", ScoreRequest(items), ScoreReply, timeout_seconds)
    except (Refused, TimeoutError) as error:
        return [Failure(str(error) or f"{service.peer} took over {timeout_seconds:g} s")] * len(items)
    if len(reply.rewards) != len(items):
        raise UserError(
            f"{service.peer} sent {len(reply.rewards)} rewards for {len(items)} items",
            "send one for each",
            code="reward_count_wrong",
        )
    null = Failure(f"{service.peer} sent null")
    return [reply.errors.get(at, null) if reward is None else reward for at, reward in enumerate(reply.rewards)]


def _broken(name: str, when: str, failure: Failure) -> Exception:
    message = f"The grader {name} failed {when}: {failure.cause}"
    return (
        GraderBroken(failure.traceback + message)
        if failure.traceback
        else UserError(f"{message}.", code="grader_broken")
    )
