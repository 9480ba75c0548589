"""grpo-run: starts the roles, shows the trainer's progress, and ends them all when one ends."""

import logging
import re
import signal
import sys
import time

from grpo_trainer.config.files import save_config
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.errors import USER_ERROR_EXIT_CODE, UserError
from grpo_trainer.launcher.plan import role_configs
from grpo_trainer.launcher.processes import Child, stop
from grpo_trainer.model_files import require_model
from grpo_trainer.monitoring.run_dir import RunDirectory
from grpo_trainer.monitoring.tail import Tail
from grpo_trainer.net.client import Client

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
SHOWN_LOG_LINES = 25

_WORTH_SHOWING = re.compile(r"[\d:]+ (grpo-\w+: warning: |grpo-train: waiting for (a batch|grpo-serve))")


def main(config: RunConfig) -> None:
    roles = role_configs(config)
    require_model(config.model_name)
    run_dir = RunDirectory(config.save_path, config.training_steps)
    with run_dir.claimed("run"):
        logs = run_dir.path / "logs"
        logs.mkdir(exist_ok=True)
        save_config(config, run_dir.path / "config.yaml")
        log.info(
            "starting the %s engine on port %d; each role logs to %s", roles["serve"].engine, roles["serve"].port, logs
        )
        children: dict[str, Child] = {}
        try:
            for role, role_config in roles.items():
                save_config(role_config, logs / f"{role}.yaml")
                # -P keeps the working directory off the path, where a user's files could shadow a library.
                command = [sys.executable, "-P", "-u", "-m", "grpo_trainer.cli", role]
                children[role] = Child([*command, "--config", str(logs / f"{role}.yaml")], logs / f"{role}.log")
            _supervise(children, run_dir, Client("grpo-api", roles["train"].atropos_url))
        finally:
            stop(children.values())
    log.info("done; the model is in %s", run_dir.path / f"step_{config.training_steps}")


def _supervise(children: dict[str, Child], run_dir: RunDirectory, api: Client) -> None:
    logs = [Tail(child.log_path) for child in children.values()]
    while True:
        codes = {role: child.exit_code() for role, child in children.items()}
        for line in filter(_WORTH_SHOWING.match, [line for tail in logs for line in tail.new_lines()]):
            print(line, file=sys.stderr)
        for line in run_dir.new_progress():
            print(line, flush=True)
        if codes["train"] == 0:
            return
        for role, code in codes.items():
            # An environment leaves as soon as the run is finished, just before the trainer.
            if code is not None and not ((role, code) == ("env", 0) and api.call("GET", "/status")["finished"]):
                raise _failure(role, code, children[role])
        time.sleep(POLL_SECONDS)


def _failure(role: str, code: int, child: Child) -> UserError:
    lines = child.last_lines(SHOWN_LOG_LINES)
    explained = [line.partition(": error: ")[2] for line in lines if line.startswith(f"grpo-{role}: error: ")]
    if code == USER_ERROR_EXIT_CODE and explained:
        return UserError(explained[-1])
    print("\n".join(lines), file=sys.stderr)
    ending = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    return UserError(f"grpo-{role} {ending}; its last lines are above, and the rest is in {child.log_path}.")
