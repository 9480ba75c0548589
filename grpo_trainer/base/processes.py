"""Child processes. Each leads a process group of its own, so that all that it starts can be ended with it."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from grpo_trainer.base.logs import as_entry
from grpo_trainer.base.signals import signals_deferred
from grpo_trainer.errors import ExplainedError, UserError, decode_error, encode_error

if TYPE_CHECKING:
    from asyncio.subprocess import Process

GRACE_SECONDS = 8.0

TRACKER_SECONDS = 2.0
SAVING_SECONDS = 600.0
"""How long a trainer that is told to stop gets for its checkpoint."""
_prctl = ctypes.CDLL(None).prctl
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PARENT_FLAG = "--parent="


class Child:
    """A process that we started, with its log."""

    def __init__(
        self, command: list[str], log_path: Path, variables: Mapping[str, str] | None = None, ours: bool = False
    ) -> None:
        """A program that is `ours` gets one more argument, from which it makes its `Parent`."""
        self.log_path = log_path
        self._report = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the child.
        weakref.finalize(self, self._report.close)
        with open(log_path, "ab") as log:
            self._process = subprocess.Popen(
                command + [f"{_PARENT_FLAG}{os.getpid()},{self._report.fileno()}"] * ours,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[self._report.fileno()] * ours,
                start_new_session=True,
                preexec_fn=lambda: signal_when_parent_dies(signal.SIGTERM),  # In case we are killed outright.
            )
        self.pid = self._process.pid

    def reported_error(self, kind: type[UserError]) -> UserError | None:
        """The error that the child handed to its `Parent` before it ended."""
        report = os.pread(self._report.fileno(), 2**20, 0).partition(b"\n")[0]
        return decode_error(report, kind) if report else None

    def exit_code(self) -> int | None:
        """Negative for a signal. The child is left unreaped, so that its id cannot pass to a stranger."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def last_lines(self, count: int) -> list[str]:
        with open(self.log_path, "rb") as log:
            log.seek(max(self.log_path.stat().st_size - 2**16, 0))
            return log.read().decode(errors="replace").splitlines()[-count:]

    def terminate(self) -> None:
        """Ask the child alone, so that it can end its own children in good order."""
        os.kill(self.pid, signal.SIGTERM)
        os.killpg(self.pid, signal.SIGCONT)

    def is_suspended(self) -> bool:
        return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def kill_group(self) -> None:
        """End whatever is left of the group, and wait until it has gone."""
        _kill_all_but_trackers(_members(self.pid))
        _wait_for_group(self.pid, TRACKER_SECONDS)
        os.killpg(self.pid, signal.SIGKILL)
        _wait_for_group(self.pid, GRACE_SECONDS)
        self._process.wait()


def signal_running(process: "Process", number: int) -> None:
    """Signal asyncio's child, unless it has ended. Its own `kill` may reap it, which loses its exit code."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)


def signal_when_parent_dies(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Have a descendant whose parent ends become this process's child, and not init's."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


@dataclass(frozen=True)
class Parent:
    """In a `Child` of ours: the process that started this one."""

    pid: int
    report_descriptor: int

    @classmethod
    def taken_from(cls, argv: list[str]) -> "Parent | None":
        """Remove the argument that `Child` added, if there is one."""
        if not argv[-1].startswith(_PARENT_FLAG):
            return None
        return cls(*map(int, argv.pop().removeprefix(_PARENT_FLAG).split(",")))

    def follow(self) -> None:
        """Once the parent is gone, end this process's whole group. The one signal that it is sent may be missed."""
        group = os.getpid()
        if os.fork() == 0:  # A thread would end with the role, before its children.
            try:
                with suppress(psutil.NoSuchProcess):
                    watched = psutil.Process(self.pid)
                    while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
                        time.sleep(0.5)
                _wait_for_group(group, GRACE_SECONDS)
                _kill_all_but_trackers(_members(group))
            finally:
                os._exit(0)


def print_error(command: str, error: ExplainedError, parent: Parent | None) -> None:
    """Show the error that ends a command, and hand it to the parent."""
    print(as_entry(f"{command}: error: {error}"), file=sys.stderr, flush=True)
    if parent:
        os.write(parent.report_descriptor, f"{encode_error(error)}\n".encode())


def exit_at_once(command: str, error: UserError) -> NoReturn:
    """From any thread: show the error, and end this process and its descendants, with no clean-up that could hang."""
    try:
        print_error(command, error, None)
        _kill_all_but_trackers(psutil.Process().children(recursive=True))
    finally:
        os._exit(error.EXIT_CODE)


def stop(children: Iterable[Child], grace_seconds: float = GRACE_SECONDS, then: Iterable[Child] = ()) -> None:
    """End the children and their descendants, and afterwards those in `then`. A signal has to wait for that."""
    with signals_deferred():
        _stop_together(list(children), grace_seconds)
        _stop_together(list(then), GRACE_SECONDS)


def _stop_together(children: list[Child], grace_seconds: float) -> None:
    for child in children:
        child.terminate()
    deadline = time.monotonic() + grace_seconds
    while any(child.exit_code() is None for child in children) and time.monotonic() < deadline:
        time.sleep(0.05)
    for child in children:
        child.kill_group()


def _members(group: int) -> list[psutil.Process]:
    """Those that still run, but for this process."""
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if (
                process.pid != os.getpid()
                and os.getpgid(process.pid) == group
                and process.status() != psutil.STATUS_ZOMBIE
            ):
                found.append(process)
    return found


def _kill_all_but_trackers(processes: list[psutil.Process]) -> None:
    """multiprocessing's tracker removes the others' shared memory once they have gone, and then leaves."""
    for process in processes:
        with suppress(psutil.Error):
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                process.kill()


def _wait_for_group(group: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _members(group) and time.monotonic() < deadline:
        time.sleep(0.02)
