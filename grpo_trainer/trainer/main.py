"""grpo-train."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from grpo_trainer.config.checks import flag
from grpo_trainer.config.files import STORED_CONFIGS, save_config
from grpo_trainer.config.options import EngineOptions
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.importing import heavy_imports
from grpo_trainer.launcher.plan import owned_server
from grpo_trainer.launcher.roles import torchrun_size
from grpo_trainer.models.files import require_model
from grpo_trainer.monitoring.checkpoints import Progress
from grpo_trainer.monitoring.run_dir import RunDirectory
from grpo_trainer.net.waiting import Waiting
from grpo_trainer.report.main import write_report
from grpo_trainer.trainer.rollouts import connect
from grpo_trainer.wire.rollouts import INSTANCE_VARIABLE

if TYPE_CHECKING:
    from grpo_trainer.trainer.loop import Trainer

log = logging.getLogger(__name__)


def main(config: TrainConfig) -> None:
    if torchrun_size() > 1 and os.environ["RANK"] != "0":
        with heavy_imports():
            from grpo_trainer.ranks.starting import follow

        return follow()
    Waiting.limit_seconds = config.stall_timeout
    with open_trainer(config) as trainer:
        trainer.run()
    if INSTANCE_VARIABLE not in os.environ:  # grpo-run writes its own, however the run ends.
        write_report(config.save_path)


@contextmanager
def open_trainer(config: TrainConfig) -> Iterator["Trainer"]:
    if config.weight_bridge_mode == "none":
        owned_server(config)
    elif unused := [flag(name) for name, usual in vars(EngineOptions()).items() if getattr(config, name) != usual]:
        log.warning("the trainer starts no server in this mode, so give %s to grpo-serve", " and ".join(unused))
    require_model(config.model_name)
    run_dir = RunDirectory(config)
    with run_dir.claimed("train") as checkpoint:
        with heavy_imports():  # Only after the quick checks, as torch takes seconds.
            import torch

            from grpo_trainer.bridge.opening import open_bridge
            from grpo_trainer.ranks import team
            from grpo_trainer.ranks.exhaustion import explaining_out_of_memory
            from grpo_trainer.trainer.checkpoint import require_shared_disk
            from grpo_trainer.trainer.learner import Learner
            from grpo_trainer.trainer.loop import Trainer
            from grpo_trainer.trainer.loss import Loss

        Loss(config)  # A mistake in it shows before any wait.
        progress = checkpoint.progress if checkpoint else Progress.at_start(config)
        if config.resume and not checkpoint:
            log.warning("%s holds no checkpoint to resume from, so the run starts at step 1", run_dir.path)
        run_dir.rewind(progress.step)
        save_config(config, run_dir.path / STORED_CONFIGS["grpo-train"])
        rollouts = connect(config)
        torch.manual_seed(progress.seed)
        with explaining_out_of_memory(config), open_bridge(config, resuming=checkpoint is not None) as bridge:
            require_shared_disk(run_dir.path)
            plan = team.current.plan
            assert plan is not None
            config = dataclasses.replace(config, **plan.flags)
            with bridge.readable():
                loss = team.keep(Loss, config)
                learner = team.keep(Learner, config, bridge.model, loss, progress.seed, plan.sums_on_device)
                bridge.take_turns_with(learner.tensors)
            trainer = Trainer(config, bridge, learner, rollouts, progress)
            if checkpoint:
                trainer.resume(checkpoint)
            yield trainer
