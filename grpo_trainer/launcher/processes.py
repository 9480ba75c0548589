"""Child processes. Each leads a process group of its own, so that all that it starts can be ended with it."""

import ctypes
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

GRACE_SECONDS = 8.0

SAVING_SECONDS = 600.0
"""How long a trainer that is told to stop gets for its checkpoint."""
_PARENT_VARIABLE = "GRPO_PARENT_PID"
_prctl = ctypes.CDLL(None).prctl
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Child:
    def __init__(self, command: list[str], log_path: Path, variables: Mapping[str, str] | None = None) -> None:
        self.log_path = log_path
        with open(log_path, "ab") as log:
            self._process = subprocess.Popen(
                command,
                env={**(variables or os.environ), _PARENT_VARIABLE: str(os.getpid())},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: signal_when_parent_dies(signal.SIGTERM),  # In case we are killed outright.
            )
        self.pid = self._process.pid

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

    def kill_group(self) -> None:
        """End whatever is left of the group, and wait until it has gone."""
        os.killpg(self.pid, signal.SIGKILL)
        deadline = time.monotonic() + GRACE_SECONDS
        while self._group_runs() and time.monotonic() < deadline:
            time.sleep(0.02)
        self._process.wait()

    def _group_runs(self) -> bool:
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    return True
        return False


def signal_when_parent_dies(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def follow_parent(grace_seconds: float) -> None:
    """In a child: end its group once its parent is gone. A starting vLLM misses the one signal that it is sent."""
    parent = os.environ.pop(_PARENT_VARIABLE, None)

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(0.5)
        time.sleep(grace_seconds)
        os.killpg(os.getpid(), signal.SIGKILL)

    if parent and os.getpgrp() == os.getpid():
        threading.Thread(target=watch, daemon=True).start()


def stop(children: Iterable[Child], grace_seconds: float = GRACE_SECONDS, then: Iterable[Child] = ()) -> None:
    """End the children and their descendants, and afterwards those in `then`. A second Ctrl-C cannot cut this short."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in _STOP_SIGNALS}
    try:
        _stop_together(list(children), grace_seconds)
        _stop_together(list(then), GRACE_SECONDS)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _stop_together(children: list[Child], grace_seconds: float) -> None:
    for child in children:
        child.terminate()
    deadline = time.monotonic() + grace_seconds
    while any(child.exit_code() is None for child in children) and time.monotonic() < deadline:
        time.sleep(0.05)
    for child in children:
        child.kill_group()
