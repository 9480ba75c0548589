"""Runs an agent in a process of its own for each episode. The other side of this is keeper.py."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

import msgspec

from grpo_trainer.base.logs import QuotingPipe, printable
from grpo_trainer.base.processes import GRACE_SECONDS, signal_running
from grpo_trainer.envs.agents import keeper
from grpo_trainer.envs.agents.keeper import Ending, Job, Setup
from grpo_trainer.envs.rollout import EpisodeFailed
from grpo_trainer.errors import GraderBroken, PeerFailure, UserError
from grpo_trainer.net.ports import LOOPBACK
from grpo_trainer.net.token import without_token
from grpo_trainer.net.waiting import REPEAT_SECONDS, Waiting
from grpo_trainer.wire.grading import Failure


class AgentProcesses:
    """Starts agents, and sees each of them out."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._starting = asyncio.Lock()

    async def run(self, job: Job) -> Ending:
        """Run the agent to its end. When this returns, or is cancelled, none of the episode's processes is left."""
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=2**30)
            with closing(writer):
                async with self._starting:  # One at a time, so that the control socket never fills.
                    self._hand_over(theirs)
                    with suppress(ConnectionError):
                        await reader.readline()
                writer.write(msgspec.json.encode(job) + b"\n")
                try:
                    ending = await _ending_from(reader)
                except asyncio.CancelledError:
                    with suppress(OSError):  # A TimeoutError is one.
                        writer.write_eof()
                        await asyncio.wait_for(_ending_from(reader), GRACE_SECONDS)
                    raise
        if ending is None:
            raise EpisodeFailed(Failure("the agent's process could not be started, or was lost with its keeper"))
        return ending

    def _hand_over(self, connection: socket.socket) -> None:
        try:
            with connection:
                socket.send_fds(self._control, [b"\n"], [connection.fileno()])
        except OSError as error:
            raise PeerFailure(
                f"The process that starts agents is gone ({error.strerror})",
                "if memory ran out, lower --max-agents",
                code="agent_lost",
            ) from None


async def _ending_from(reader: asyncio.StreamReader) -> Ending | None:
    """Wait for an agent's end, and log what it printed, in one piece."""
    with suppress(ConnectionError, msgspec.DecodeError):
        ending = msgspec.json.decode(await reader.readline(), type=Ending)
        if ending.output.strip():
            print(printable(ending.output.rstrip()), file=sys.stderr)
        return ending
    return None


def openai_variables(base_url: str, api_key: str, model: str) -> dict[str, str]:
    """What points a client at the endpoint, and at no hosted service or proxy."""
    unproxied = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK)))
    return {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,  # The name that older clients read.
        "OPENAI_API_KEY": api_key,
        "OPENAI_MODEL": model,
        "OPENAI_AGENTS_DISABLE_TRACING": os.environ.get("OPENAI_AGENTS_DISABLE_TRACING", "1"),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if unproxied.startswith("*,") else unproxied),
    }


@asynccontextmanager
async def open_processes(setup: Setup, variables: dict[str, str]) -> AsyncIterator[AgentProcesses]:
    """Load the agent, with these variables in its environment."""
    control, theirs = socket.socketpair()
    with control, closing(QuotingPipe()) as output:
        with theirs:
            starter = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", keeper.__name__),
                stdin=theirs.fileno(),
                stdout=output.descriptor,
                stderr=output.descriptor,
                env=without_token() | variables,
                start_new_session=True,  # So it survives whatever ends our group, and can still clear up.
            )
        try:
            await _load(control, setup)
            yield AgentProcesses(control)
        finally:
            signal_running(starter, signal.SIGTERM)
            try:
                await asyncio.wait_for(starter.wait(), GRACE_SECONDS)
            except TimeoutError:
                signal_running(starter, signal.SIGKILL)


async def _load(control: socket.socket, setup: Setup) -> None:
    reader, writer = await asyncio.open_connection(sock=control.dup())
    with closing(writer):
        writer.write(msgspec.json.encode(setup) + b"\n")
        loaded, waiting = asyncio.ensure_future(reader.readline()), Waiting()
        while not (await asyncio.wait([loaded], timeout=REPEAT_SECONDS))[0]:
            waiting.say(f"the agent's code to load: {setup.function}", news=True)
    if loaded.exception() or not loaded.result():
        raise UserError(
            f"The process ended while it loaded {setup.function}", "see what it printed", code="agent_unloadable"
        )
    if failure := msgspec.json.decode(loaded.result(), type=Failure | None):
        raise (
            GraderBroken(failure.traceback) if failure.traceback else UserError(failure.cause, code="agent_unloadable")
        )
