"""Graders that run here, in worker processes. One that hangs or dies is replaced."""

import asyncio
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Any

import msgspec

from grpo_trainer.base.logs import QuotingPipe
from grpo_trainer.base.processes import signal_running
from grpo_trainer.config.tasks import GraderOptions
from grpo_trainer.errors import GraderBroken, UserError
from grpo_trainer.grading.calling import Convention, Signature, timed_out
from grpo_trainer.grading.failures import LONGEST_CAUSE
from grpo_trainer.net.token import without_token
from grpo_trainer.net.waiting import Waiting
from grpo_trainer.wire.grading import Failure, Graded, ScoreRequest

EXIT_SECONDS = 3.0
"""For an idle worker to end by itself, and so to flush what its grader wrote."""
CONCURRENT_GRACE_SECONDS = 2.0
"""A worker times each async call itself, and needs this long to report the others' rewards."""


class Pool:
    """Grading processes, each of which has loaded the same graders."""

    def __init__(self, specs: list[str], size: int, options: GraderOptions) -> None:
        self._specs, self._options = specs, options
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Process] = []
        self._running: set[Process] = set()
        self._output = QuotingPipe()
        self.signatures: dict[str, Signature] = {}

    async def start(self) -> None:
        """One worker, to see that the graders load. The others start when they are needed."""
        self._idle.append(await self._new_worker())

    async def run(self, spec: str, convention: Convention, request: ScoreRequest) -> Graded:
        """Have one worker grade a request. The deadline begins when a worker has it."""
        seconds, count = self._options.grader_timeout, len(request.items)
        job = msgspec.json.encode((spec, convention, request)) + b"\n"
        async with self._slots:
            try:
                worker, line = self._idle.pop() if self._idle else await self._new_worker(), b""
            except (UserError, GraderBroken, OSError) as error:  # The code has loaded before, and may load again.
                last_line = str(error).strip().rpartition("\n")[2][:LONGEST_CAUSE]
                return Graded([Failure(f"no new process could load it: {last_line}")] * count)
            assert worker.stdin and worker.stdout
            try:
                async with asyncio.timeout(seconds + CONCURRENT_GRACE_SECONDS * self.signatures[spec].concurrent):
                    worker.stdin.write(job)
                    line = await worker.stdout.readline()
            except TimeoutError:
                return Graded([timed_out(seconds)] * count)
            finally:
                if line.endswith(b"\n"):
                    self._idle.append(worker)
                else:  # Also when the caller has gone, or the next job would get this one's reply.
                    await self._end(worker)
        if not line.endswith(b"\n"):
            return Graded([Failure(f"its process ended with code {worker.returncode}")] * count)
        return msgspec.json.decode(line, type=Graded)

    async def close(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(EXIT_SECONDS):
                    await asyncio.gather(*map(_dismiss, self._idle))
        finally:
            for worker in list(self._running):
                await self._end(worker)
            self._output.close()

    async def _new_worker(self) -> Process:
        options = self._options
        command = [sys.executable, "-P", "-u", "-m", "grpo_trainer.grading.worker"]
        command += [str(options.grader_timeout), str(options.trust_remote_code), options.env_args or "{}", *self._specs]
        streams: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": self._output.descriptor, "limit": 2**30}
        worker = await asyncio.create_subprocess_exec(*command, **streams, process_group=0, env=without_token())
        self._running.add(worker)
        assert worker.stdout
        try:
            loaded, waiting = asyncio.ensure_future(worker.stdout.readline()), Waiting()
            while not (await asyncio.wait([loaded], timeout=options.grader_timeout))[0]:
                waiting.say(f"the reward's code to load: {', '.join(self._specs)}", news=True)
            greeting = msgspec.json.decode(loaded.result() or b"null", type=list[Signature] | Failure | None)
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
        self.signatures = dict(zip(self._specs, greeting, strict=True))
        return worker

    async def _end(self, worker: Process) -> None:
        """The wait lasts until its pipes close, which is when its whole process group has gone."""
        signal_running(worker, signal.SIGKILL)
        if worker.stdin:
            worker.stdin.close()
        await worker.wait()
        self._running.discard(worker)


class LocalGrader:
    """One of a pool's graders."""

    def __init__(self, pool: Pool, spec: str) -> None:
        self._pool, self._spec = pool, spec
        self.signature = pool.signatures[spec]
        self.convention = self.signature.shapes[0]

    async def grade(self, request: ScoreRequest) -> Graded:
        """Where a call for several items fails as a whole, find those at fault, and grade the others without them."""
        places = list(range(len(request.items)))
        graded = await self.attempt(request, self.convention)
        if not (self._takes_several(self.convention) and len(places) > 1 and failed_as_one(graded)):
            return graded
        alone = await self._each_alone(request, self.convention)
        if not self.convention.batched:
            return alone
        # A function may compare a group's completions, so the sound ones go together once more.
        graded = Graded(alone.grades)
        if sound := [at for at in places if not isinstance(alone.grades[at], Failure)]:
            graded.take(sound, await self.attempt(request.only(sound), self.convention))
        return graded

    async def attempt(self, request: ScoreRequest, convention: Convention) -> Graded:
        """Call the function in this way, once for each item or once for all."""
        if self._takes_several(convention):
            return await self._pool.run(self._spec, convention, request)
        return await self._each_alone(request, convention)

    def _takes_several(self, convention: Convention) -> bool:
        return convention.batched or self.signature.concurrent

    async def _each_alone(self, request: ScoreRequest, convention: Convention) -> Graded:
        places = range(len(request.items))
        results = await asyncio.gather(*(self._pool.run(self._spec, convention, request.only([at])) for at in places))
        return joined(results)


def failed_as_one(graded: Graded) -> bool:
    """True if every item has the same failure, as when the call for all of them has failed."""
    return isinstance(first := graded.grades[0], Failure) and all(each == first for each in graded.grades)


def joined(singles: list[Graded]) -> Graded:
    """One result from those for single items."""
    graded = Graded([None] * len(singles))
    for at, single in enumerate(singles):
        graded.take([at], single)
    return graded


async def _dismiss(worker: Process) -> None:
    assert worker.stdin
    worker.stdin.close()
    await worker.wait()
