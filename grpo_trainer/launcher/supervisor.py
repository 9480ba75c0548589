"""Keeps a run's roles going: what crashes or hangs is started again, a bounded number of times."""

import logging
import shutil
import time
from collections.abc import Collection
from contextlib import closing, suppress
from typing import Any

from grpo_trainer.base.processes import SAVING_SECONDS, Child, stop
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.config.training import NEWEST
from grpo_trainer.errors import PeerFailure, Refused, UserError
from grpo_trainer.launcher.console import Console
from grpo_trainer.launcher.health import RoleState
from grpo_trainer.net.client import Client, Unreachable
from grpo_trainer.runs.checkpoints import Checkpoint
from grpo_trainer.runs.directory import RunDirectory
from grpo_trainer.runs.roles import failure, kind, start_role

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
FORGOTTEN_AFTER_SECONDS = 86_400.0
HEAD_START_SECONDS = 10.0
"""For the trainer's own deadline, which can say more."""


class Supervisor:
    """Starts a run's roles, restarts those that crash or hang, and stops them at the end."""

    def __init__(
        self, config: RunConfig, roles: dict[str, Any], variables: dict[str, dict[str, str]], run_dir: RunDirectory
    ) -> None:
        self._variables = variables
        self._config = config
        self._roles = roles
        self._run_dir = run_dir
        self._logs = run_dir.path / "logs"
        self._console = Console(config, roles, run_dir)
        self._children: dict[str, Child] = {}
        self._restarts: dict[str, list[float]] = {role: [] for role in roles}
        self._given_up: set[str] = set()
        self._has_worked = False

    def run(self, checkpoint: Checkpoint | None) -> None:
        self._rewind(checkpoint)
        try:
            self._start_missing(await_trainer=checkpoint is not None)
            while True:
                codes = {role: child.exit_code() for role, child in self._children.items()}
                self._show_news()
                if codes["train"] == 0:
                    return
                self._look_after(codes)
                time.sleep(POLL_SECONDS)
        finally:
            with closing(self._console):
                self._stop(list(self._children), SAVING_SECONDS)

    def _look_after(self, codes: dict[str, int | None]) -> None:
        for role in self._roles:  # The trainer is last, as its end may only follow from another's.
            if (code := codes.get(role)) is not None and not (kind(role) == "env" and code == 0 and self._finished()):
                error = failure(role, code, self._children[role])
                if self._is_spare(role) and (code == UserError.EXIT_CODE or self._has_no_restart_left(role)):
                    log.warning("%s The run goes on without grpo-%s.", error, role)
                    self._stop([role], 0)
                    self._given_up.add(role)
                    return None
                if not self._may_work_again(role, code):
                    raise UserError(error.cause + self._findings(), error.remedy, code=error.code)
                lost_peer = role == "train" and code == PeerFailure.EXIT_CODE
                return self._restart(role, str(error), everything=lost_peer)
        if time.monotonic() - self._last_news > self._config.stall_timeout + HEAD_START_SECONDS:
            said = "".join(self._children["train"].last_lines(1)) or "nothing"
            cause = f"Nothing has happened for --stall-timeout, {self._config.stall_timeout:g} s"
            cause += f"; grpo-train last said: {said}."
            if not self._has_worked:
                raise UserError(cause + self._findings(), code="stalled")
            self._restart("train", cause, everything=True)

    def _may_work_again(self, role: str, code: int) -> bool:
        """A mistake, or a crash before anything has worked, would only happen again. A kill need not."""
        if code == UserError.EXIT_CODE:
            return False
        # A server cannot tell whether its engine was killed or has crashed, so it gets one more try.
        lost_engine = kind(role) == "serve" and code == PeerFailure.EXIT_CODE
        return code < 0 or self._has_worked or (lost_engine and not self._restarts[role])

    def _restart(self, role: str, cause: str, everything: bool) -> None:
        cause += self._findings()
        most = self._config.max_restarts
        if self._has_no_restart_left(role):
            raise PeerFailure(
                f"{cause} It has used up --max-restarts ({most})",
                "mend the cause, and pass --resume",
                code="restarts_used_up",
            )
        self._restarts[role].append(time.monotonic())
        count = len(self._restarts[role])
        # A trainer gives a lone server its weights only as it starts.
        with_trainer = role == "serve" and self._config.num_servers == 1
        ending = list(self._children) if everything else [role, "train"] if with_trainer else [role]
        log.warning("%s Restarting %s (%d of %d).", cause, "every role" if everything else f"grpo-{role}", count, most)
        if "train" in ending:  # An environment may have left, taking the run for finished.
            ending += [each for each, child in self._children.items() if each not in ending and child.exit_code() == 0]
        self._stop(ending, min(SAVING_SECONDS, self._config.stall_timeout))
        if "train" in ending:
            self._roles["train"] = self._roles["train"].with_flags(resume=NEWEST)
            self._rewind(self._run_dir.starting_point(NEWEST))
        self._start_missing(await_trainer=True)

    def _has_no_restart_left(self, role: str) -> bool:
        self._restarts[role] = [
            each for each in self._restarts[role] if time.monotonic() - each < FORGOTTEN_AFTER_SECONDS
        ]
        return len(self._restarts[role]) >= self._config.max_restarts

    def _is_spare(self, role: str) -> bool:
        others = [child for each, child in self._children.items() if kind(each) == "serve" and each != role]
        return kind(role) == "serve" and self._has_worked and any(each.exit_code() is None for each in others)

    def _start_missing(self, await_trainer: bool) -> None:
        for role, config in self._roles.items():
            if role not in {*self._children, *self._given_up}:
                flags = [f"--instance={role}"] * (kind(role) in ("env", "train"))
                flags += ["--awaits-trainer"] * (await_trainer and kind(role) == "serve")
                variables = {}
                if self._given_up:  # A new trainer must not wait for them.
                    variables["NUM_INFERENCE_NODES"] = str(self._config.num_servers - len(self._given_up))
                variables |= self._variables.get(kind(role), {})
                self._children[role] = start_role(role, config, self._logs, variables, flags)
        self._last_news = time.monotonic()

    def _stop(self, roles: list[str], saving_seconds: float) -> None:
        """The trainer first, so that it can save while its peers are still there."""
        ending = {role: self._children.pop(role) for role in roles}
        self._show_news(stopping=roles)
        stop([ending.pop("train")] if "train" in ending else [], saving_seconds, then=ending.values())
        self._show_news()

    def _rewind(self, checkpoint: Checkpoint | None) -> None:
        self._run_dir.rewind(checkpoint.progress.step if checkpoint else 0)
        self._console.rewind()

    def _show_news(self, stopping: Collection[str] = ()) -> None:
        states: dict[str, RoleState] = dict.fromkeys(self._roles, "ended")
        states |= {role: "running" for role, child in self._children.items() if child.exit_code() is None}
        states |= dict.fromkeys(stopping, "stopping")
        if self._console.show(states, {role: len(times) for role, times in self._restarts.items()}):
            self._has_worked, self._last_news = True, time.monotonic()

    def _finished(self) -> bool:
        """An environment leaves as soon as the run is finished, just before the trainer."""
        try:
            return Client("grpo-api", self._roles["train"].atropos_url).call("GET", "/status", timeout=2)["finished"]
        except Unreachable:
            return True  # Then the API is the one to look after.

    def _findings(self) -> str:
        """What a role cannot say of itself."""
        found = [f"grpo-{role} is suspended" for role, child in self._children.items() if child.is_suspended()]
        for role, child in self._children.items() if self._has_worked else ():
            if kind(role) in ("serve", "router", "api") and child.exit_code() is None and not self._answers(role):
                found.append(f"grpo-{role} does not answer")
        with suppress(OSError):
            if shutil.disk_usage(self._run_dir.path).free < 2**20:
                found.append(f"the disk of {self._run_dir.path} is full")
        return f" ({'; '.join(found)})" if found else ""

    def _answers(self, role: str) -> bool:
        try:
            Client(role, f"http://{self._roles[role].host}:{self._roles[role].port}").call("GET", "/health", timeout=2)
        except (UserError, Refused) as error:
            return not isinstance(error, Unreachable)
        return True
