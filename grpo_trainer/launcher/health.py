"""How each role is: from its process, its log, and where it has a port, its answer to /health."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from grpo_trainer.base.logs import LogLine, read_line
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.net.client import Client
from grpo_trainer.net.waiting import REPEAT_SECONDS

RoleState = Literal["running", "stopping", "ended"]
Condition = Literal["starting", "up", "waiting", "no answer", "not ready", "stopping", "ended"]

ASK_EVERY_SECONDS = 1.0
ANSWER_WITHIN_SECONDS = 3.0


@dataclass
class Role:
    """What the launcher knows of one role."""

    url: str | None
    state: RoleState = "running"
    restarts: int = 0
    answer: Condition = "starting"
    said: LogLine | None = None
    said_at: float = 0.0

    @property
    def condition(self) -> Condition:
        if self.state != "running":
            return self.state
        return "waiting" if self._waits else self.answer

    @property
    def remark(self) -> str:
        if self.state != "running":
            return ""
        if self._waits or self.answer == "starting":
            return "" if not self.said else "for " * (self.said.kind == "waiting") + self.said.text
        return self.url or ""

    @property
    def _waits(self) -> bool:
        """A role repeats itself for as long as it waits, and does not say when that is over."""
        return bool(self.said and self.said.kind == "waiting") and time.monotonic() - self.said_at < 2 * REPEAT_SECONDS


class Health:
    """Keeps each role's condition, from its answers and its log."""

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self.roles = {
            name: Role(f"http://{config.host}:{config.port}" if hasattr(config, "port") else None)
            for name, config in configs.items()
        }
        self.queue: dict[str, Any] | None = None
        """The rollout API's last /status."""
        self._api_url = getattr(configs.get("train"), "atropos_url", None) if "api" in configs else None
        self._done = threading.Event()

    def update(
        self,
        states: Mapping[str, RoleState],
        restarts: Mapping[str, int],
        logs: Mapping[str, list[str]],
        progressed: bool,
    ) -> None:
        for name, role in self.roles.items():
            state, count = states.get(name, "ended"), restarts.get(name, 0)
            if state == "running" and (role.state != "running" or count > role.restarts):
                role.answer, role.said = "starting", None
            role.state, role.restarts = state, count
            for line in filter(None, map(read_line, logs.get(name, ()))):
                if line.kind in ("info", "waiting"):
                    role.said, role.said_at = line, time.monotonic()
            if progressed:  # It ends every wait, and is the only sign of life from a role without a port.
                role.said, role.answer = None, role.answer if role.url else "up"

    def start_asking(self) -> None:
        """A thread for each, so that a role that hangs hides no other's state."""
        for role in self.roles.values():
            if role.url:
                threading.Thread(target=self._ask_health, args=(role, Client("a role", role.url)), daemon=True).start()
        if self._api_url:
            threading.Thread(target=self._ask_queue, args=(Client("grpo-api", self._api_url),), daemon=True).start()

    def stop_asking(self) -> None:
        self._done.set()

    def _ask_health(self, role: Role, client: Client) -> None:
        while not self._done.is_set():
            try:
                client.call("GET", "/health", timeout=ANSWER_WITHIN_SECONDS)
                role.answer = "up"
            except (UserError, Refused) as error:
                if role.answer != "starting":
                    role.answer = "not ready" if isinstance(error, Refused) else "no answer"
            self._done.wait(ASK_EVERY_SECONDS)

    def _ask_queue(self, client: Client) -> None:
        while not self._done.is_set():
            with suppress(UserError, Refused):  # The API's own row says so.
                self.queue = client.call("GET", "/status", timeout=ANSWER_WITHIN_SECONDS)
            self._done.wait(ASK_EVERY_SECONDS)
