"""The legacy bridge: the trainer owns the server, and starts it again on a checkpoint."""

import dataclasses
import logging
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import torch

from grpo_trainer.bridge.base import ProbedBridge
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import release_cached_gpu_memory
from grpo_trainer.bridge.placement import announce_memory, place, trainer_devices
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.launcher.plan import owned_server
from grpo_trainer.launcher.processes import stop
from grpo_trainer.launcher.roles import require_running, start_role
from grpo_trainer.models import distinct_tensors, load_model, save_model
from grpo_trainer.wire.weights import AWAIT_TRAINER_VARIABLE, WeightVersion

log = logging.getLogger(__name__)


class RestartBridge(ProbedBridge):
    def __init__(self, link: ServerLink, config: TrainConfig, held: ExitStack) -> None:
        self._config = config
        self._serve = owned_server(config)
        self._folder = config.save_path / ".served"
        held.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._running = held.enter_context(ExitStack())
        self._link = link
        self._start(config.model_name)
        announce_memory(link, config, shared=False)
        super().__init__(link, load_model(config.model_name, getattr(torch, link.served.dtype)))
        place(self.model, trainer_devices(link.workers), config)
        self._label(self.version)
        self._probe.check()

    def check(self) -> None:
        require_running("serve", self._server)

    def _deliver(self, version: WeightVersion) -> tuple[int, float]:
        folder = self._folder / f"version_{version.number}"
        save_model(self.model, self._config.model_name, folder)
        stopped = time.monotonic()
        self._running.close()
        for older in set(self._folder.iterdir()) - {folder}:
            shutil.rmtree(older)
        release_cached_gpu_memory()
        self._start(str(folder))
        self._label(version)
        return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")), time.monotonic() - stopped

    def _start(self, model: str) -> None:
        logs = self._config.save_path / "logs"
        log.info("starting grpo-serve on %s; it logs to %s", model, logs / "serve.log")
        # Until it is labelled it answers 503, so no rollout comes from weights without a version.
        self._server = start_role(
            "serve", dataclasses.replace(self._serve, model_name=model), logs, {AWAIT_TRAINER_VARIABLE: "1"}
        )
        self._running.callback(stop, [self._server])
        self._link.wait_for(model, self.check)
        self._running.enter_context(self._link.attached())

    def _label(self, version: WeightVersion) -> None:
        self._link.verify(distinct_tensors(self.model))
        self._link.publish(version)
