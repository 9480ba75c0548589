"""What grpo-run shows, read from a real pseudo-terminal."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
import time
from collections import defaultdict
from contextlib import suppress

import psutil
import pytest
import rich

from grpo_trainer.config.roles import EnvConfig, RunConfig
from grpo_trainer.launcher.health import Health
from grpo_trainer.launcher.live_view import LiveView
from grpo_trainer.net.ports import free_ports
from tests.support.roles import BIN, DEADLINE_SECONDS, read_metrics, running, words
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS

ESCAPE = r"\x1b\[[\d;?]*[A-Za-z]"
COLOUR = re.compile(r"\x1b\[(\d+;)*(3|9)\d[;m]")
STEP = {
    "weight_version": 3,
    "reward/mean": 0.5,
    "policy/logprob_gap_max": 2e-5,
    "staleness/max": 1,
    "queue/dropped": 0,
    "train/skipped": None,
    "sync/bytes": 2_000_000,
    "sync/probe_gap": 1e-6,
    "time/sync": 0.25,
    "time/step": 30.0,
}
# Stands in for the supervisor, so that a test can write the roles' files itself. A line in `say` is logged.
SUPERVISOR = """
import logging, pathlib, sys, time
from grpo_trainer.config import roles
from grpo_trainer.launcher.console import Console
from grpo_trainer.base.logs import Tail, log_to_stderr
from grpo_trainer.runs.directory import RunDirectory

log_to_stderr("grpo-run")
config = roles.RunConfig.from_flags(model_name="[red]m", save_path=pathlib.Path("."))
api, absent = map(int, sys.argv[1:])
configs = {
    "serve-2": roles.ServeConfig.from_flags(model_name="m", port=absent),
    "api": roles.ApiConfig.from_flags(port=api),
    "env-2": roles.EnvConfig.from_flags(),
    "train": roles.TrainConfig.from_flags(model_name="m", atropos_url=f"http://127.0.0.1:{api}"),
}
console, say = Console(config, configs, RunDirectory(config)), Tail(pathlib.Path("say"))
console.rewind()
print("ready", flush=True)
while not pathlib.Path("end").exists():
    console.show(dict.fromkeys(configs, "running"), {"env-2": 2})
    for line in say.new_lines():
        logging.getLogger("grpo_trainer").warning("%s", line)
        pathlib.Path("said").touch()
    time.sleep(0.02)
console.close()
"""


class Terminal:
    def __init__(self, folder, command, columns, **variables):
        self._columns, self._bytes = columns, b""
        self._lines, self._row, self._column, self._obeyed = defaultdict(str), 0, 0, 0
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (40, columns))
        modes = termios.tcgetattr(slave)
        modes[3] |= termios.NOFLSH  # Else Ctrl-C discards what this slow reader has yet to take.
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        inherited = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        env = inherited | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"} | variables
        self.process = subprocess.Popen(command, cwd=folder, env=env, preexec_fn=lambda: os.login_tty(slave))
        os.close(slave)

    @property
    def raw(self):
        return self._bytes.decode(errors="ignore")

    @property
    def screen(self):
        """With what has scrolled off it. A control sequence that the view has no need of fails the test."""
        whole = re.sub(r"\x1b(\[[\d;?]*)?\Z", "", self.raw)
        for piece in re.findall(rf"{ESCAPE}|.", whole[self._obeyed :], re.S):
            self._obey(piece)
        self._obeyed = len(whole)
        return "\n".join(self._lines[row].rstrip() for row in range(self._row + 1)).rstrip()

    def _obey(self, piece):
        if piece == "\r":
            self._column = 0
        elif piece in ("\n", "\x1b[1A"):
            self._row += 1 if piece == "\n" else -1
        elif piece == "\x1b[2K":
            self._lines[self._row] = ""
        elif not re.fullmatch(r"\x1b\[([\d;]*m|\?25[hl])", piece):
            assert piece.isprintable(), repr(piece)
            if self._column == self._columns:
                self._row, self._column = self._row + 1, 0
            line, at = self._lines[self._row], self._column
            self._lines[self._row], self._column = line.ljust(at)[:at] + piece + line[at + 1 :], at + 1

    def read(self):
        """Returns whether more may come."""
        try:
            while select.select([self._master], [], [], 0.05)[0]:
                self._bytes += os.read(self._master, 2**16)
        except OSError:
            return False
        return True

    def until(self, pattern):
        deadline, is_open = time.monotonic() + DEADLINE_SECONDS, True
        while not re.search(pattern, screen := self.screen, re.M):
            assert is_open and time.monotonic() < deadline, screen
            is_open = self.read()
        return screen

    def type(self, keys):
        os.write(self._master, keys)

    def exit_code(self):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while self.read():
            assert time.monotonic() < deadline, self.screen
        return self.process.wait()

    def close(self):
        os.close(self._master)  # It hangs up.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.process.kill()


@pytest.fixture
def terminal(tmp_path):
    opened = []
    yield lambda *arguments, **variables: opened.append(Terminal(tmp_path, *arguments, **variables)) or opened[-1]
    for each in opened:
        each.close()


@pytest.fixture
def console(terminal, tmp_path):
    def console(columns=80, api_port=None, **variables):
        (tmp_path / "logs").mkdir()
        free, absent = free_ports(2)
        shown = terminal([sys.executable, "-c", SUPERVISOR, str(api_port or free), str(absent)], columns, **variables)
        shown.until("ready")
        return shown

    return console


def append(path, line):
    with open(path, "a") as file:
        file.write(f"{json.dumps(line) if isinstance(line, dict) else line}\n")


@pytest.mark.slow
def test_a_real_run_is_shown_until_ctrl_c(terminal, model_folder, tmp_path):
    flags = words(model=model_folder("llama"), engine="transformers", training_steps=100_000, **SMALL_STEPS | SAMPLING)
    shown = terminal([BIN / "grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", *flags], 80)
    shown.until(r"waiting for serve.* to start")
    shown.until(r"^step .* [1-9]\d*/100000\nreward +[▁-█]+ +0\.\d+ from .*\ntime .* about .* left")
    shown.until(r"^queue .* [1-9]\d* trained.*\nweights +version \d+ · staleness .*\nlast sync .* probe gap")
    shown.until(r"^serve +● up .*\napi +● up .*\nenv +● up\ntrain +● up")
    processes = psutil.Process(shown.process.pid).children(recursive=True)
    shown.type(b"\x03")

    assert shown.exit_code() == 128 + signal.SIGINT and not running(processes)
    last, screen = read_metrics(tmp_path / "run")[0][-1]["step"], shown.screen
    assert f"saved run/step_{last}\n" in screen and f" {last}/100000\n" in screen and "stopped after" in screen
    assert screen.count("→ run ─") == 1 and "0/100000  accuracy" in screen and COLOUR.search(shown.raw)
    assert shown.raw.rindex("\x1b[?25h") > shown.raw.rindex("\x1b[?25l")


@pytest.mark.parametrize(("columns", "variables"), [(80, {"NO_COLOR": "1"}), (200, {})])
def test_logs_go_above_the_view_and_nothing_in_them_is_obeyed(console, api, tmp_path, columns, variables):
    append(tmp_path / "metrics.jsonl", STEP | {"step": 1, "reward/mean": 0.25})  # Before a resume.
    shown = console(columns, api.port, **variables)
    hostile = "\x1b[2J\x1b]0;title\x07\x9b[/bold]"
    append(tmp_path / "logs/env-2.log", f"12:00:00 grpo-env: warning: it wrote {hostile}")
    append(tmp_path / "logs/env-2.log", f"12:00:00 grpo-env: waiting for {hostile}{' a tool' * 50}")
    append(tmp_path / "say", f"the launcher says {hostile}")
    shown.until(r"^env-2 +● waiting +restarts: 2  for \\x1b\[2J.*…\ntrain +● starting")
    shown.until(r"waiting for serve-2 to start(.|\n)*^api +● up")

    append(tmp_path / "metrics.jsonl", STEP | {"step": 2, "train/skipped": "tied"})
    screen = shown.until(r"2/10\n(.|\n)*^train +● up")
    above, view = screen.split("── [red]m → . ─")
    assert above.count(r"\x07\x9b[/bold]") == 2
    assert re.search("reward +▁{4,}█{4,} ", view)
    for part in ("0.500 from 0.250", "about 4 min 00 s left", "0 groups queued", "gap 2.0e-05", "2.0 MB in 0.25 s"):
        assert part in view
    assert "1 of the last 2 steps skipped: every group is tied" in view
    assert bool(COLOUR.search(shown.raw)) != ("NO_COLOR" in variables)

    api.stop()
    shown.until(r"^api +● no answer")


def test_neither_a_frozen_role_nor_a_frozen_terminal_holds_up_the_supervisor(console, api, tmp_path):
    api.process.send_signal(signal.SIGSTOP)
    shown = console(api_port=api.port)
    shown.until("waiting for serve-2, api to start")
    shown.type(b"\x13")  # Ctrl-S.
    append(tmp_path / "say", "more than a terminal can buffer " * 5000)
    api.process.send_signal(signal.SIGCONT)
    api.until((tmp_path / "said").exists)
    (tmp_path / "end").touch()
    shown.type(b"\x11")
    assert shown.exit_code() == 0


@pytest.mark.parametrize("variables", [{"TERM": "dumb"}, {"PYTHONIOENCODING": "ascii"}])
def test_a_terminal_that_cannot_draw_gets_plain_lines(console, tmp_path, variables):
    shown = console(**variables)
    append(tmp_path / "logs/env-2.log", "12:00:00 grpo-env: warning: \x1b[2J")
    append(tmp_path / "metrics.jsonl", STEP | {"step": 1, "reward/part/a": 1, "reward/part/\x1b": 0})
    shown.until(r"^step  1/10  reward 0.500 \(a 1.000, \\x1b 0.000\)")
    assert r"warning: \x1b[2J" in shown.until("warning") and "\x1b" not in shown.raw


def test_of_many_roles_only_those_in_trouble_get_a_row(capsys):
    health = Health({f"env-{number}": EnvConfig.from_flags() for number in range(30)})
    health.update(dict.fromkeys(health.roles, "running") | {"env-7": "ended"}, {}, {}, progressed=True)
    rich.print(LiveView(RunConfig.from_flags(model_name="m"), health))
    assert re.search(r"\nenv-7 +● ended *\n29 roles +● up +env-0, env-1, .*\n$", capsys.readouterr().out)
