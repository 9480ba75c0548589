"""Finds a run's roles, and checks what a run must hold whatever happened to them."""

import json
import signal
import sqlite3
from contextlib import closing, contextmanager, suppress

import psutil

from grpo_trainer.base.signals import STOP_SIGNALS, exit_on_signals
from tests.support.roles import fault_switch, read_metrics, running


def role_of(launcher, name):
    """The role's process, or None between two of its lives."""
    for child in running(psutil.Process(launcher.process.pid).children()):
        with suppress(psutil.Error):
            if child.cmdline()[5:6] == [name]:
                return child


def vllm_processes(front_end, kind):
    """Those of the kind "EngineCore" or "Worker", by the titles that vLLM gives them."""
    return [each for each in running(front_end.children(recursive=True)) if f"VLLM::{kind}" in each.cmdline()[0]]


class Hold:
    """Holds a trainer just before its call to a route. Start the trainer, or its launcher, with `variables`."""

    def __init__(self, folder):
        self._folder = folder
        self.variables = {"PYTHONPATH": fault_switch(folder)["PYTHONPATH"], "GRPO_TEST_HOLD": str(folder)}
        self.release()

    def release(self, until=""):
        """Let the trainer go on, as far as its next call to the route `until`."""
        (self._folder / "hold").write_text(until)
        (self._folder / "held").unlink(missing_ok=True)

    def reached(self):
        return (self._folder / "held").exists()

    def run_to(self, route, role):
        self.release(until=route)
        role.until(self.reached)


def steps_done(folder):
    path = folder / "metrics.jsonl"
    return path.read_text().count('"reward/mean"') if path.exists() else 0


def assert_whole(folder, steps):
    """Every step is on record once, and every group is accounted for."""
    assert [each["step"] for each in read_metrics(folder)[0]] == list(range(1, steps + 1))
    with closing(sqlite3.connect(folder / "queue/queue.sqlite")) as db:
        [(ledger,)], [(queued,)] = db.execute("SELECT json FROM ledger"), db.execute("SELECT count(*) FROM groups")
    ledger = json.loads(ledger)
    assert ledger["accepted"] == ledger["trained"] + queued + sum(ledger["dropped"].values()) >= 2 * steps
    return ledger


@contextmanager
def stopping_at_sigterm():
    """The test's own process takes signals as a command does."""
    earlier = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        with exit_on_signals():
            yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
