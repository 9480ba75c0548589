"""The console scripts. Each imports its role only after its flags are read, so --help and mistakes are quick."""

import importlib
import os
import signal
import sys
from functools import partial

from grpo_trainer.cli.flags import parse
from grpo_trainer.config.roles import (
    ApiConfig,
    DoctorConfig,
    EnvConfig,
    EvalConfig,
    MergeConfig,
    RewardConfig,
    RunConfig,
    ServeConfig,
    TrainConfig,
)
from grpo_trainer.errors import GraderBroken, Refused, UserError
from grpo_trainer.logs import log_to_stderr
from grpo_trainer.model_files import REMOTE_CODE_VARIABLE

_ROLES: dict[str, tuple[type, str]] = {
    "serve": (ServeConfig, "grpo_trainer.serving.main"),
    "api": (ApiConfig, "grpo_trainer.api.main"),
    "env": (EnvConfig, "grpo_trainer.envs.main"),
    "train": (TrainConfig, "grpo_trainer.trainer.main"),
    "run": (RunConfig, "grpo_trainer.launcher.main"),
    "reward": (RewardConfig, "grpo_trainer.grading.main"),
    "eval": (EvalConfig, "grpo_trainer.evaluation"),
    "doctor": (DoctorConfig, "grpo_trainer.doctor.main"),
    "merge": (MergeConfig, "grpo_trainer.merge"),
}


def run_command(role: str, argv: list[str] | None = None) -> None:
    config_type, module = _ROLES[role]
    command = f"grpo-{role}"
    log_to_stderr(command)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # In a log file they are only noise.
    # As an exit, a signal unwinds the stack, so that a role lets go of what it holds.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, stay.
            signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        config: object = parse(config_type, command, sys.argv[1:] if argv is None else argv)
        if getattr(config, "trust_remote_code", False):
            os.environ[REMOTE_CODE_VARIABLE] = "1"
        importlib.import_module(module).main(config)
    except (UserError, Refused) as error:
        print(f"{command}: error: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, Refused) else error.EXIT_CODE)
    except GraderBroken as error:
        print(error, file=sys.stderr)
        sys.exit(UserError.EXIT_CODE)


serve = partial(run_command, "serve")
api = partial(run_command, "api")
env = partial(run_command, "env")
train = partial(run_command, "train")
run = partial(run_command, "run")
reward = partial(run_command, "reward")
evaluate = partial(run_command, "eval")
doctor = partial(run_command, "doctor")
merge = partial(run_command, "merge")
