"""Copies a run's records to Weights & Biases. No failure of its own ends a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpo_trainer.config.files import plain_values
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.monitoring.run_dir import Metrics
from grpo_trainer.wire.rollouts import Group

log = logging.getLogger(__name__)

STEPS_BETWEEN_TABLES = 10
PATIENCE_SECONDS = 30.0


class WandbLog:
    def __init__(self, config: TrainConfig, run_id: str) -> None:
        self._run: Any = None
        self._warned = False
        if not config.use_wandb:
            return
        with self._excused():
            import wandb

            self._run = wandb.init(
                project=config.wandb_project,
                group=config.wandb_group,
                name=config.save_path.resolve().name,
                id=run_id,
                resume="allow",
                dir=config.save_path,
                config=plain_values(config),
                settings=wandb.Settings(
                    console="off",
                    **dict.fromkeys(("init_timeout", "login_timeout", "finish_timeout"), PATIENCE_SECONDS),
                ),
            )
            self._run.define_metric("*", step_metric="step")  # W&B's own counter cannot go back, as a resume does.

    def record(self, metrics: Metrics, groups: list[Group]) -> None:
        if self._run is None:
            return
        with self._excused():
            import wandb

            values: dict[str, Any] = {key: each for key, each in metrics.items() if isinstance(each, int | float)}
            if metrics["step"] % STEPS_BETWEEN_TABLES == 1 and (rows := _sample_rows(groups)):
                values["samples"] = wandb.Table(["prompt", "completion", "reward"], rows)
            self._run.log(values)

    def close(self) -> None:
        if self._run is not None:
            with self._excused():
                self._run.finish()

    @contextmanager
    def _excused(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                log.warning("W&B failed (%r); the run goes on, and metrics.jsonl has every figure", error)
            self._warned = True


def _sample_rows(groups: list[Group]) -> list[list[Any]]:
    return [
        ["\n".join(str(each["content"]) for each in messages[:-1]), str(messages[-1]["content"]), float(score)]
        for group in groups[:4]
        for messages, score in zip(group.messages or (), group.scores, strict=False)
        if messages
    ]
