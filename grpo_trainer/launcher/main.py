"""grpo-run: starts the roles, and ends them all when the trainer is done."""

import logging
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory

from grpo_trainer.config.engines import choose_engine
from grpo_trainer.config.files import STORED_CONFIGS, save_config
from grpo_trainer.config.network import PeerOptions
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.data.tables import SUFFIXES
from grpo_trainer.envs.dry_run import dry_run
from grpo_trainer.envs.task import load_task
from grpo_trainer.errors import UserError
from grpo_trainer.grading.specs import require_grader
from grpo_trainer.launcher.layout import lay_out, visible_gpus
from grpo_trainer.launcher.memory import announce, plan_for, print_plan
from grpo_trainer.launcher.plan import env_configs, role_configs, role_variables, server_for, with_steps_for_epochs
from grpo_trainer.launcher.roles import serving
from grpo_trainer.launcher.supervisor import Supervisor
from grpo_trainer.models.files import require_model
from grpo_trainer.monitoring.run_dir import RunDirectory
from grpo_trainer.net.ports import free_ports
from grpo_trainer.report.main import write_report

log = logging.getLogger(__name__)


def main(config: RunConfig) -> None:
    require_model(config.model_name)
    if config.plan:
        return print_plan(config)
    if config.dry_run:
        return _dry_run(config)
    _require_files(config)
    config = with_steps_for_epochs(config)
    layout = lay_out(config, visible_gpus())
    planned = plan_for(config, layout) if layout.gpus else None
    roles = role_configs(config, layout, planned.plan if planned else None)
    run_dir = RunDirectory(config)
    with run_dir.claimed("run") as checkpoint:
        save_config(config, run_dir.path / STORED_CONFIGS["grpo-run"])
        engine, port = choose_engine(config), roles["train"].vllm_port
        log.info("starting the %s engine on port %d; each role logs to %s", engine, port, run_dir.path / "logs")
        log.info("%s", layout)
        if planned:
            announce(planned)
        try:
            Supervisor(config, roles, role_variables(config, layout), run_dir).run(checkpoint)
        except SystemExit:
            log.info("stopped; to go on: grpo-run --resume --save-path %s", shlex.quote(str(run_dir.path)))
            raise
        finally:
            if run_dir.metrics_path.exists():
                write_report(run_dir.path)
    log.info("done; the model is in %s", run_dir.checkpoint(config.training_steps))


def _require_files(config: RunConfig) -> None:
    """Before a run directory exists, whose config a --resume would inherit."""
    for spec in config.reward:
        require_grader(spec)
    for path in map(Path, filter(None, (config.data, config.eval_data))):
        if path.suffix.lower() in SUFFIXES and not (config.data_url or path.exists()):
            raise UserError(f"There is no file {path}", "check the path", code="file_missing")


def _dry_run(config: RunConfig) -> None:
    [port] = free_ports(1)
    envs = env_configs(config, vllm_port=port, atropos_url=PeerOptions.atropos_url).values()
    tasks = [load_task(each) for each in envs]
    with TemporaryDirectory(prefix="grpo-dry-run-") as logs, serving(server_for(config, port), Path(logs)):
        for env, task in zip(envs, tasks, strict=True):
            dry_run(env, task, env.server_urls[0])
