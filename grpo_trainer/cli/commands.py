"""The console scripts. Each imports its role only after its flags are read, so --help and mistakes are quick."""

import importlib
import os
import signal
import sys
from dataclasses import dataclass
from typing import NoReturn

import grpo_trainer
from grpo_trainer.cli.flags import parse
from grpo_trainer.cli.help import help_text
from grpo_trainer.cli.signals import exit_on_signals
from grpo_trainer.config import roles
from grpo_trainer.config.report import ReportConfig
from grpo_trainer.errors import GraderBroken, Refused, UserError, exit_code_of
from grpo_trainer.importing import heavy_imports
from grpo_trainer.launcher.processes import Parent, print_error
from grpo_trainer.logs import log_to_stderr
from grpo_trainer.models.files import REMOTE_CODE_VARIABLE
from grpo_trainer.monitoring.printable import printable
from grpo_trainer.net.token import demand_token_on

COMMANDS: dict[str, "Command"] = {}
"""By role. A command enters itself."""


@dataclass(frozen=True)
class Command:
    role: str
    config_type: type
    module: str
    """Its `main` takes the config."""
    example: str

    def __post_init__(self) -> None:
        COMMANDS[self.role] = self

    @property
    def name(self) -> str:
        return f"grpo-{self.role}"

    def __call__(self, argv: list[str] | None = None, parent: Parent | None = None) -> None:
        argv = sys.argv[1:] if argv is None else argv
        if "--help" in argv or "-h" in argv:
            _print_and_exit(help_text(self.config_type, self.name, self.example))
        if "--version" in argv:
            _print_and_exit(f"{self.name} {grpo_trainer.__version__}\n")
        try:
            self.execute(argv, marks_news=parent is not None)
        except (UserError, Refused) as error:
            print_error(self.name, error, parent)
            sys.exit(exit_code_of(error))
        except GraderBroken as error:
            print(printable(str(error)), file=sys.stderr)
            sys.exit(UserError.EXIT_CODE)

    def execute(self, argv: list[str], marks_news: bool = False) -> None:
        """It takes over the process's logging and signals."""
        log_to_stderr(self.name, marks_news)
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # In a log file they are only noise.
        with exit_on_signals():
            config: object = parse(self.config_type, self.name, argv)
            if getattr(config, "trust_remote_code", False):
                os.environ[REMOTE_CODE_VARIABLE] = "1"
            demand_token_on(getattr(config, "host", None), getattr(config, "trusted_network", False))
            with heavy_imports():
                role = importlib.import_module(f"grpo_trainer.{self.module}")
            role.main(config)


def _print_and_exit(text: str) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A reader such as head may leave early.
    print(text, end="", flush=True)
    sys.exit(0)


_MODEL = "--model HuggingFaceTB/SmolLM2-135M-Instruct"
_TASK = "--data questions.csv --reward reward.py:reward"

serve = Command("serve", roles.ServeConfig, "serving.main", f"{_MODEL} --port 9001")
api = Command("api", roles.ApiConfig, "api.main", "--port 8000 --state-dir queue")
env = Command("env", roles.EnvConfig, "envs.main", f"{_TASK} --group-size 8")
train = Command("train", roles.TrainConfig, "trainer.main", f"{_MODEL} --weight-bridge-mode shared_vllm")
run = Command("run", roles.RunConfig, "launcher.main", f"{_MODEL} {_TASK} --training-steps 20 --save-path runs/first")
reward = Command("reward", roles.RewardConfig, "grading.main", "--reward reward.py:reward --port 8002")
data = Command("data", roles.DataConfig, "data.main", "--data questions.csv --port 8001")
router = Command("router", roles.RouterConfig, "routing.main", "--vllm-urls http://node1:9001 http://node2:9001")
evaluate = Command("eval", roles.EvalConfig, "evaluation", f"--model runs/first/step_20 {_TASK}")
doctor = Command("doctor", roles.DoctorConfig, "doctor.main", "--bridges single-copy lora")
merge = Command("merge", roles.MergeConfig, "merge", "--adapter runs/first/adapter_step_20 --output merged")
report = Command("report", ReportConfig, "report.main", "runs/first runs/second --output comparison.html")
