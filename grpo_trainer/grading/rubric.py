"""A weighted sum of graders, wherever each runs: in a pool of worker processes, or behind a URL."""

import asyncio
import logging
import sys
from asyncio.subprocess import PIPE, Process
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import msgspec

from grpo_trainer.config.tasks import GraderOptions
from grpo_trainer.errors import GraderBroken, Refused, UserError
from grpo_trainer.grading.specs import MODEL, is_url, label, require_grader
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.net.token import without_token
from grpo_trainer.net.waiting import Waiting
from grpo_trainer.wire.grading import Failure, Grade, Item, ScoreReply, ScoreRequest

log = logging.getLogger(__name__)


FAILURES_IN_A_ROW = 64
SERVICE_PATIENCE = 10
"""In timeouts, as a service has a queue before its own deadline."""
EXIT_SECONDS = 3.0
"""For an idle worker to end by itself, and so to flush what its grader wrote."""


class Grading(Protocol):
    """Grades items, wherever the grader runs."""

    async def __call__(self, items: list[Item]) -> list[Grade]: ...


@dataclass(frozen=True)
class Part:
    """One grader of a rubric, with its weight."""

    weight: float
    grade: Grading


@dataclass(frozen=True)
class Scores:
    """A rubric's result for a list of items."""

    totals: list[float]
    parts: dict[str, list[float]]
    """Before their weights."""
    failures: dict[int, Failure]


class Rubric:
    """Adds up weighted graders, and keeps count of their failures."""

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
                held.push_async_callback(
                    (pool := Pool(specs, size, options.grader_timeout, options.trust_remote_code)).close
                )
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


class Pool:
    """Grading processes. One that hangs or dies is replaced."""

    def __init__(self, specs: list[str], size: int, timeout_seconds: float, trust_remote_code: bool = False) -> None:
        self._trust_remote_code = trust_remote_code
        self._specs = specs
        self._timeout_seconds = timeout_seconds
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Process] = []
        self._running: set[Process] = set()
        self._batched: list[str] = []

    async def start(self) -> None:
        """One worker, to see that the graders load. The others start when they are needed."""
        self._idle.append(await self._new_worker())

    async def grade(self, spec: str, items: list[Item]) -> list[Grade]:
        jobs = [items] if spec in self._batched else [[item] for item in items]
        return [grade for grades in await asyncio.gather(*(self._run(spec, each) for each in jobs)) for grade in grades]

    async def close(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(EXIT_SECONDS):
                    await asyncio.gather(*map(_dismiss, self._idle))
        finally:
            for worker in list(self._running):
                await self._end(worker)

    async def _run(self, spec: str, items: list[Item]) -> list[Grade]:
        request = msgspec.json.encode((spec, items)) + b"\n"
        async with self._slots:
            worker, line = self._idle.pop() if self._idle else await self._new_worker(), b""
            assert worker.stdin and worker.stdout
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    worker.stdin.write(request)
                    line = await worker.stdout.readline()
            except TimeoutError:
                return [Failure(f"it took over --grader-timeout, {self._timeout_seconds:g} s")] * len(items)
            finally:
                if line.endswith(b"\n"):
                    self._idle.append(worker)
                else:  # Also when the caller has gone, or the next job would get this one's reply.
                    await self._end(worker)
        if not line.endswith(b"\n"):
            return [Failure(f"its process ended with code {worker.returncode}")] * len(items)
        return msgspec.json.decode(line, type=list[Grade])

    async def _new_worker(self) -> Process:
        command = [
            sys.executable,
            "-P",
            "-u",
            "-m",
            "grpo_trainer.grading.worker",
            str(self._trust_remote_code),
            *self._specs,
        ]
        self._running.add(
            worker := await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, limit=2**30, process_group=0, env=without_token()
            )
        )
        assert worker.stdout
        try:
            loaded, waiting = asyncio.ensure_future(worker.stdout.readline()), Waiting()
            while not (await asyncio.wait([loaded], timeout=self._timeout_seconds))[0]:
                waiting.say(f"the reward's code to load: {', '.join(self._specs)}", news=True)
            greeting = msgspec.json.decode(loaded.result() or b"null", type=list[str] | Failure | None)
            if greeting is None:
                raise UserError(
                    f"The process ended while it loaded {', '.join(self._specs)}",
                    "see what it printed",
                    code="grader_unloadable",
                )
            if isinstance(greeting, Failure):
                raise (
                    GraderBroken(greeting.traceback)
                    if greeting.traceback
                    else UserError(greeting.cause, code="grader_unloadable")
                )
        except BaseException:
            await self._end(worker)
            raise
        self._batched = greeting
        return worker

    async def _end(self, worker: Process) -> None:
        """The wait lasts until its pipes close, which is when its whole process group has gone."""
        with suppress(ProcessLookupError):
            worker.kill()
        if worker.stdin:
            worker.stdin.close()
        await worker.wait()
        self._running.discard(worker)


async def _dismiss(worker: Process) -> None:
    assert worker.stdin
    worker.stdin.close()
    await worker.wait()
