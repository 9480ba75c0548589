"""The console scripts. Each imports its role only after its flags are read, so --help and mistakes are quick."""

import importlib
import os
import signal
import sys
from dataclasses import dataclass
from importlib import metadata

from grpo_trainer.base.imports import heavy_imports
from grpo_trainer.base.logs import as_entry, log_to_stderr
from grpo_trainer.base.processes import Parent, print_error
from grpo_trainer.base.signals import exit_on_signals
from grpo_trainer.config import roles
from grpo_trainer.config.flags import parse
from grpo_trainer.config.help import print_full_help, short_help
from grpo_trainer.config.network import ListenOptions
from grpo_trainer.config.options import Options
from grpo_trainer.config.report import ReportConfig
from grpo_trainer.errors import GraderBroken, Refused, UserError, exit_code_of
from grpo_trainer.net.connections import raise_open_files_limit
from grpo_trainer.net.token import read_token_once, token_demanded_on

COMMANDS: dict[str, "Command"] = {}
"""By role. A command enters itself."""
_MODEL = "--model HuggingFaceTB/SmolLM2-135M-Instruct"
_TASK = "--data questions.csv --reward reward.py:reward"
_TRAINING = (
    "training_steps batch_size gradient_accumulation_steps lr weight_bridge_mode load_in_4bit save_path resume "
    "eval_interval max_staleness"
)


@dataclass(frozen=True)
class Command:
    """One of the grpo-* commands. Calling it parses the flags, and only then imports the role."""

    role: str
    config_type: type[Options]
    module: str
    """Its `main` takes the config."""
    example: str
    first_flags: str = ""
    """The fields that --help shows. A command with few flags names none, and shows them all."""

    def __post_init__(self) -> None:
        COMMANDS[self.role] = self

    @property
    def name(self) -> str:
        return f"grpo-{self.role}"

    def __call__(self, argv: list[str] | None = None, parent: Parent | None = None) -> None:
        argv = sys.argv[1:] if argv is None else argv
        if {"--help", "-h", "--help-all"} & set(argv):
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A reader such as head may leave early.
            if "--help-all" in argv or not self.first_flags:
                print_full_help(self.config_type, self.name, self.example)
            print(short_help(self.config_type, self.name, self.example, self.first_flags.split()))
            sys.exit(0)
        if "--version" in argv:
            print(self.name, metadata.version("grpo-trainer"))
            sys.exit(0)
        try:
            self.execute(argv, marks_news=parent is not None)
        except (UserError, Refused) as error:
            print_error(self.name, error, parent)
            sys.exit(exit_code_of(error))
        except GraderBroken as error:
            print(as_entry(str(error)), file=sys.stderr)
            sys.exit(UserError.EXIT_CODE)

    def execute(self, argv: list[str], marks_news: bool = False) -> None:
        """It takes over the process's logging and signals."""
        log_to_stderr(self.name, marks_news)
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # In a log file they are only noise.
        with exit_on_signals():
            config = parse(self.config_type, self.name, argv)
            read_token_once()
            raise_open_files_limit()
            if isinstance(config, ListenOptions):
                token_demanded_on(config.host, config.trusted_network)  # So that its lack shows before any wait.
            with heavy_imports():
                role = importlib.import_module(f"grpo_trainer.{self.module}")
            role.main(config)


serve = Command(
    "serve",
    roles.ServeConfig,
    "engines.main",
    f"{_MODEL} --port 9001",
    "model_name port engine dtype max_model_len gpu_memory_utilization tensor_parallel_size enable_lora load_in_4bit",
)
api = Command("api", roles.ApiConfig, "rollout_api.main", "--port 8000 --state-dir queue", "host port state_dir")
env = Command(
    "env",
    roles.EnvConfig,
    "envs.main",
    f"{_TASK} --group-size 8",
    "data reward env tools agent group_size max_new_tokens temperature dry_run atropos_url vllm_port",
)
train = Command(
    "train",
    roles.TrainConfig,
    "trainer.main",
    f"{_MODEL} --weight-bridge-mode shared_vllm",
    f"model_name {_TRAINING} atropos_url vllm_port",
)
run = Command(
    "run",
    roles.RunConfig,
    "launcher.main",
    f"{_MODEL} {_TASK} --training-steps 20 --save-path runs/first",
    f"model_name data reward env max_new_tokens {_TRAINING} seed dry_run plan",
)
reward = Command(
    "reward", roles.RewardConfig, "grading.main", "--reward reward.py:reward --port 8002", "reward reward_weights port"
)
data = Command("data", roles.DataConfig, "envs.data_service", "--data questions.csv --port 8001", "data seed port")
router = Command(
    "router",
    roles.RouterConfig,
    "engines.router",
    "--vllm-urls http://node1:9001 http://node2:9001",
    "vllm_urls host port",
)
evaluate = Command(
    "eval",
    roles.EvalConfig,
    "cli.evaluate",
    f"--model runs/first {_TASK}",
    "model_name baseline data reward env max_new_tokens eval_limit samples json",
)
doctor = Command("doctor", roles.DoctorConfig, "doctor.main", "--bridges single-copy lora", "model_name bridges engine")
merge = Command(
    "merge", roles.MergeConfig, "model.merge", "--adapter runs/first --output merged", "adapter output dtype"
)
report = Command("report", ReportConfig, "runs.report.main", "runs/first runs/second --output comparison.html")
