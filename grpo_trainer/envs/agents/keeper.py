"""The process that starts agents. It loads the user's function once, and forks a keeper for each episode.

A keeper forks the agent, collects its output, and outlives it. It adopts every orphan below it, so when the agent ends,
or the environment hangs up, nothing that the agent started is left, not even in a session of its own.
"""

import asyncio
import gc
import inspect
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import msgspec
import psutil
from msgspec import Struct

from grpo_trainer.base.processes import adopt_orphans, signal_when_parent_dies
from grpo_trainer.base.threads import in_background
from grpo_trainer.base.user_code import keyword_caller, load_function, wanted_arguments
from grpo_trainer.errors import UserError
from grpo_trainer.grading.failures import as_reward, failure_from, in_brief, own_this_fork
from grpo_trainer.wire.grading import Failure
from grpo_trainer.wire.limits import OBSERVATION_BYTES

LOGGED_BYTES = 8192


class Setup(Struct):
    """The agent: a function as FILE.py:NAME, with the arguments that it may ask for, or else a command."""

    function: str | None
    offered: list[str]
    command: list[str]


class Job(Struct):
    """One episode."""

    arguments: dict[str, Any]
    variables: dict[str, str]


class Ending(Struct):
    """What an agent has left. A function's result is written as a command would write it."""

    code: int
    """Negative for a signal."""
    last_line: str
    output: str
    """The end of all else that it printed."""


class Result(Struct):
    """An agent's last line."""

    reward: float | bool | None = None
    completion: str | None = None
    failure: Failure | None = msgspec.field(default=None, name="grpo_failure")


def main() -> NoReturn:
    """Standard input is a socket: first comes the `Setup`, and then a connection for each episode."""
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: _exit_with_descendants())
    signal_when_parent_dies(signal.SIGTERM)  # The user's file may hang while it loads.
    try:
        start = _load(_receive(control, Setup))
    except BaseException as error:
        _send(control, Failure(str(error)) if isinstance(error, UserError) else failure_from(error))
        _exit_with_descendants()
    gc.freeze()  # Else each fork's collector would copy every page that holds an object.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _send(control, None)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection, suppress(OSError):  # A full machine costs the episode.
            _fork(partial(_keep, control, connection, start))
    _exit_with_descendants()


def _load(setup: Setup) -> Callable[[Job, int], None]:
    if setup.function is None:
        return partial(_exec, setup.command)
    base_url = os.environ["OPENAI_BASE_URL"]
    function = load_function(setup.function, "--agent", ())
    keyword_caller(function, setup.offered, setup.function)  # It refuses an argument that no episode could give.
    return partial(_call, function, _clients_of(base_url))


def _clients_of(base_url: str) -> list[Any]:
    """The openai package's clients of the endpoint that the file has made while it loaded, before there was a key."""
    with suppress(Exception):  # The package may be absent, or of any version.
        openai = sys.modules["openai"]
        # isinstance would ask each object for its class, which makes a lazy one load.
        clients = [each for each in gc.get_objects() if issubclass(type(each), openai.OpenAI | openai.AsyncOpenAI)]
        openai.OpenAI().chat.completions  # noqa: B018  It imports much on first use, which each fork would repeat.
        return [each for each in clients if str(each.base_url).rstrip("/") == base_url]
    return []


def _keep(control: socket.socket, connection: socket.socket, start: Callable[[Job, int], None]) -> None:
    control.close()
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    adopt_orphans()
    connection.sendall(b"\n")
    job = _receive(connection, Job)
    (results, result_end), (prints, print_end) = os.pipe(), os.pipe()

    def become_agent() -> None:
        connection.close()
        os.setsid()  # A script that signals its own group reaches no other episode.
        signal_when_parent_dies(signal.SIGKILL)
        os.environ.update(job.variables)
        for descriptor in (1, 2):
            os.dup2(print_end, descriptor)
        start(job, result_end)

    def kill_on_hangup() -> None:
        with suppress(OSError):
            connection.recv(1)
        _kill_descendants()

    agent = _fork(become_agent)
    os.close(result_end)
    os.close(print_end)
    written, printed = bytearray(), bytearray()
    reading = [
        in_background(partial(_read_tail, *each))
        for each in ((results, written, OBSERVATION_BYTES), (prints, printed, LOGGED_BYTES))
    ]
    in_background(kill_on_hangup)
    code = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
    _end_descendants()
    wait(reading, timeout=5)  # A daemon of the system's may have been handed a pipe.
    earlier, newline, last = written.rstrip().rpartition(b"\n")
    output = (earlier + newline)[-LOGGED_BYTES:] + printed[-LOGGED_BYTES:]
    _send(connection, Ending(code, last.decode(errors="replace"), output.decode(errors="replace")))


def _exec(command: list[str], job: Job, result_end: int) -> None:
    with tempfile.TemporaryFile() as problem:  # Unlike a pipe, it holds any size for a command that never reads it.
        problem.write(msgspec.json.encode(job.arguments) + b"\n")
        problem.seek(0)
        os.dup2(problem.fileno(), 0)
    os.dup2(result_end, 1)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, f"{command[0]}: {error.strerror}".encode())


def _call(function: Callable[..., Any], clients: list[Any], job: Job, result_end: int) -> None:
    own_this_fork()
    for client in clients:
        client.api_key = job.variables["OPENAI_API_KEY"]
    for library in filter(None, map(sys.modules.get, ("numpy.random", "torch"))):
        library.seed()  # Only `random` does so by itself in a fork.
    try:
        returned = function(**wanted_arguments(function, job.arguments))
        line = msgspec.json.encode(_as_result(asyncio.run(returned) if inspect.iscoroutine(returned) else returned))
    except BaseException as error:  # sys.exit too.
        line = msgspec.json.encode(Result(failure=failure_from(error)))
    with open(result_end, "wb") as results:
        results.write(line)
    os._exit(0)


def _as_result(returned: Any) -> Result:
    name = "completion" if isinstance(returned, str) else "reward"
    fields = returned if isinstance(returned, Mapping) else {name: returned}
    reward, completion = fields.get("reward"), fields.get("completion")
    is_sound = (reward is None or as_reward(reward) is not None) and isinstance(completion, str | None)
    if not is_sound or (reward is None and completion is None):
        return Result(failure=Failure(f"the agent returned neither a finite reward nor a text: {in_brief(returned)}"))
    return Result(as_reward(reward), completion and str.__str__(completion))


def _fork(work: Callable[[], None]) -> int:
    """The child never returns into its parent's code."""
    if child := os.fork():
        return child
    try:
        work()
    finally:
        os._exit(127)


def _read_tail(descriptor: int, tail: bytearray, most: int) -> None:
    while piece := os.read(descriptor, 2**16):
        tail += piece
        del tail[:-most]


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def _end_descendants() -> None:
    """Orphans become this process's children, so once it has no child, it has no descendant."""
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                _kill_descendants()
                os.wait()


def _exit_with_descendants() -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _end_descendants()
    os._exit(0)


def _send(connection: socket.socket, value: Any) -> None:
    connection.sendall(msgspec.json.encode(value) + b"\n")


def _receive(connection: socket.socket, kind: Any) -> Any:
    with connection.makefile("rb") as lines:
        return msgspec.json.decode(lines.readline(), type=kind)


if __name__ == "__main__":
    main()
