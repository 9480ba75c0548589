"""Worker processes for graders. One that passes its deadline is ended, since nothing less would stop it."""

import asyncio
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

import msgspec

from grpo_trainer.errors import GraderBroken, UserError
from grpo_trainer.net.token import without_token
from grpo_trainer.net.waiting import Waiting
from grpo_trainer.wire.grading import Failure, Grade, Item

EXIT_SECONDS = 3.0
"""For an idle worker to end by itself, and so to flush what its grader wrote."""


class Pool:
    def __init__(self, specs: list[str], size: int, timeout_seconds: float) -> None:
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
        command = [sys.executable, "-P", "-u", "-m", "grpo_trainer.grading.worker", *self._specs]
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
