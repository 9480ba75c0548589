"""grpo-run: starts the roles, shows the trainer's progress, and ends them all when one ends."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from grpo_trainer.config.engines import choose_engine
from grpo_trainer.config.files import save_config
from grpo_trainer.config.roles import PeerOptions, RunConfig
from grpo_trainer.envs.dry_run import dry_run
from grpo_trainer.envs.task import load_task
from grpo_trainer.launcher.plan import env_configs, role_configs, server_for, with_steps_for_epochs
from grpo_trainer.launcher.processes import SAVING_SECONDS, Child, stop
from grpo_trainer.launcher.roles import failure, kind, serving, start_role
from grpo_trainer.model_files import require_model
from grpo_trainer.monitoring.progress import progress_line
from grpo_trainer.monitoring.run_dir import RunDirectory
from grpo_trainer.monitoring.tail import Tail
from grpo_trainer.net.client import Client
from grpo_trainer.net.ports import free_ports

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
_ENV_NEWS = ".*; graded by |.*: prompts from |waiting for the reward"
_TRAINER_NEWS = "chose |saved |resumed |the trainer may need |waiting for (a batch|grpo-serve)"
_WORTH_SHOWING = re.compile(rf"[\d:]+ (grpo-\w+: warning: |grpo-env: ({_ENV_NEWS})|grpo-train: ({_TRAINER_NEWS}))")


def main(config: RunConfig) -> None:
    require_model(config.model_name)
    if config.dry_run:
        return _dry_run(config)
    config = with_steps_for_epochs(config)
    roles = role_configs(config)
    run_dir = RunDirectory(config)
    with run_dir.claimed("run") as checkpoint:
        run_dir.rewind(checkpoint.progress.step if checkpoint else 0)
        logs = run_dir.path / "logs"
        save_config(config, run_dir.path / "config.yaml")
        engine, port = choose_engine(config), roles["train"].vllm_port
        log.info("starting the %s engine on port %d; each role logs to %s", engine, port, logs)
        tails = [Tail(logs / f"{role}.log") for role in roles]
        show = partial(_show_news, tails, Tail(run_dir.metrics_path), config.training_steps)
        children: dict[str, Child] = {}
        try:
            for role, role_config in roles.items():
                children[role] = start_role(role, role_config, logs)
            _supervise(children, show, Client("grpo-api", roles["train"].atropos_url))
        finally:
            stop([children.pop("train")] if "train" in children else [], SAVING_SECONDS, then=children.values())
            show()
    log.info("done; the model is in %s", run_dir.checkpoint(config.training_steps))


def _dry_run(config: RunConfig) -> None:
    [port] = free_ports(1)
    envs = env_configs(config, vllm_port=port, atropos_url=PeerOptions.atropos_url).values()
    tasks = [load_task(each) for each in envs]
    with TemporaryDirectory(prefix="grpo-dry-run-") as logs, serving(server_for(config, port), Path(logs)):
        for env, task in zip(envs, tasks, strict=True):
            dry_run(env, task, env.server_url)


def _show_news(logs: list[Tail], metrics: Tail, total_steps: int) -> None:
    for line in filter(_WORTH_SHOWING.match, [line for tail in logs for line in tail.new_lines()]):
        print(line, file=sys.stderr)
    for line in metrics.new_lines():
        print(progress_line(json.loads(line), total_steps), flush=True)


def _supervise(children: dict[str, Child], show: Callable[[], None], api: Client) -> None:
    while True:
        codes = {role: child.exit_code() for role, child in children.items()}
        show()
        if codes["train"] == 0:
            return
        for role, code in codes.items():
            # An environment leaves as soon as the run is finished, just before the trainer.
            if code is not None and not ((kind(role), code) == ("env", 0) and api.call("GET", "/status")["finished"]):
                raise failure(role, code, children[role])
        time.sleep(POLL_SECONDS)
