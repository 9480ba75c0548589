"""Where a run's records go besides metrics.jsonl. To add a sink, write a class and name it in `open_sinks`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from grpo_trainer.config.files import plain_values
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.runs.directory import Metrics
from grpo_trainer.wire.episodes import Group

log = logging.getLogger(__name__)

STEPS_BETWEEN_TABLES = 10
PATIENCE_SECONDS = 30.0


class Sink(Protocol):
    """A reader of a run's records."""

    def record(self, metrics: Metrics, groups: list[Group]) -> None:
        """Take a step's or an evaluation's metrics, with the step's groups. Not all values are numbers.

        A resume goes back to its checkpoint, so a step may come a second time.
        """

    def close(self) -> None:
        """Finish, however the run has ended."""


def open_sinks(config: TrainConfig, run_id: str) -> list[Sink]:
    """The sinks that the flags ask for. `run_id` stays the same through a resume."""
    return [WandbSink(config, run_id)] if config.records.use_wandb else []


class WandbSink:
    """Copies the records to Weights & Biases. No failure of its own ends a run."""

    def __init__(self, config: TrainConfig, run_id: str) -> None:
        self._run: Any = None
        self._warned = False
        with self._excused():
            import wandb

            self._run = wandb.init(
                project=config.records.wandb_project,
                group=config.records.wandb_group,
                name=config.records.save_path.resolve().name,
                id=run_id,
                resume="allow",
                dir=config.records.save_path,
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
        ["\n".join(str(each["content"]) for each in messages[:-1]), str(messages[-1]["content"]), episode.reward]
        for group in groups[:4]
        for episode in group.episodes
        if (messages := episode.messages)
    ]
