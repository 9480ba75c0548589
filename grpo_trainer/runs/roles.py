"""A role as a child process."""

import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpo_trainer.base.logs import printable
from grpo_trainer.base.processes import Child, stop
from grpo_trainer.config.files import save_config
from grpo_trainer.config.roles import ServeConfig
from grpo_trainer.errors import PeerFailure, UserError
from grpo_trainer.net.client import Client
from grpo_trainer.wire.weights import WEIGHTS_PATH

log = logging.getLogger(__name__)

SHOWN_LOG_LINES = 25


def kind(role: str) -> str:
    """env-2 is an env."""
    return role.partition("-")[0]


def start_role(
    role: str, config: Any, logs: Path, variables: dict[str, str] | None = None, flags: Sequence[str] = ()
) -> Child:
    """Start a role. Its config and its log go into `logs`, and `flags` are those that no config file holds."""
    logs.mkdir(parents=True, exist_ok=True)
    save_config(config, logs / f"{role}.yaml")
    # -P keeps the working directory off the path, where a user's files could shadow a library.
    command = [sys.executable, "-P", "-u", "-m", "grpo_trainer.cli", kind(role), "--config", str(logs / f"{role}.yaml")]
    return Child([*command, *flags], logs / f"{role}.log", os.environ | (variables or {}), ours=True)


@contextmanager
def serving(config: ServeConfig, logs: Path) -> Iterator[None]:
    """A server of our own, which answers on entry, and is gone on exit."""
    server = start_role("serve", config, logs)
    try:
        client = Client("grpo-serve", f"http://{config.host}:{config.port}")
        log.info("starting a server for %s", config.model_name)
        client.call_patiently("GET", WEIGHTS_PATH, check=lambda: require_running("serve", server))
        yield
    finally:
        stop([server])


def require_running(role: str, child: Child) -> None:
    if (code := child.exit_code()) is not None:
        raise failure(role, code, child)


def failure(role: str, code: int, child: Child) -> UserError:
    """The error of a role that has ended: its own, or else one that points to its last lines, which are printed."""
    error_type = UserError if code == UserError.EXIT_CODE else PeerFailure
    if code == error_type.EXIT_CODE and (reported := child.reported_error(error_type)):
        return reported
    print(printable("\n".join(child.last_lines(SHOWN_LOG_LINES))), file=sys.stderr)
    ending = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    where = f"its last lines are above, and the rest is in {child.log_path}"
    ending += ", as when the machine runs out of memory" * (code == -signal.SIGKILL)
    return error_type(f"grpo-{role} {ending}", where, code="role_failed")
