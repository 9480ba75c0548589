"""grpo-train."""

import os

from grpo_trainer.base.gpus import torchrun_size
from grpo_trainer.base.imports import heavy_imports
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.runs.report.main import write_report
from grpo_trainer.trainer.training import open_training


def main(config: TrainConfig) -> None:
    if config.demonstrations.dry_run:
        with heavy_imports():
            from grpo_trainer.trainer.sft_source import dry_run
        return dry_run(config)
    if torchrun_size() > 1 and os.environ["RANK"] != "0":
        with heavy_imports():
            from grpo_trainer.distributed.startup import follow
        return follow()
    with open_training(config) as training:
        from grpo_trainer.trainer.loop import train_steps  # It needs torch, which comes after the quick checks.

        train_steps(training)
    if config.instance is None:  # grpo-run writes its own report, however the run ends.
        write_report(config.records.save_path)
