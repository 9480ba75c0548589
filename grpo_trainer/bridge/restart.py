"""The legacy bridge: the trainer owns the server, and starts it again on a checkpoint."""

import dataclasses
import logging
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

from grpo_trainer.bridge.base import ProbedBridge
from grpo_trainer.bridge.checksums import added
from grpo_trainer.bridge.memory import release_cached_gpu_memory
from grpo_trainer.bridge.outbox import Outbox
from grpo_trainer.bridge.placement import take_devices
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.launcher.plan import owned_server
from grpo_trainer.launcher.processes import stop
from grpo_trainer.launcher.roles import require_running, start_role
from grpo_trainer.ranks import team
from grpo_trainer.ranks.saving import save_model
from grpo_trainer.ranks.stored import own_model
from grpo_trainer.wire.weights import AWAIT_TRAINER_VARIABLE, WeightVersion

log = logging.getLogger(__name__)


class RestartBridge(ProbedBridge):
    def __init__(self, servers: Servers, config: TrainConfig, held: ExitStack) -> None:
        self._config = config
        self._serve = owned_server(config)
        self._folder = config.save_path / ".served"
        held.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._running = held.enter_context(ExitStack())
        self._link = servers.lone_link()
        self._start(config.model_name)
        take_devices(servers, config, held)
        super().__init__(servers, team.keep(own_model, config.model_name, servers.served.dtype))
        self._outbox = team.keep(Outbox, self.model)
        self._verify()
        self._link.publish(self.version)
        self._probe.check(servers)

    def check(self) -> None:
        require_running("serve", self._server)

    def _deliver(self, version: WeightVersion) -> int:
        # The path is in the key of vLLM's compile cache, so every version is served from the same one.
        saved, folder = self._folder / "next", self._folder / "model"
        shutil.rmtree(saved, ignore_errors=True)  # A trainer that was killed may have left one.
        save_model(self.model, self._config.model_name, saved)
        self._link.paused_at = time.monotonic()
        self._running.close()
        for older in set(self._folder.iterdir()) - {saved}:
            shutil.rmtree(older)
        saved.rename(folder)
        release_cached_gpu_memory()
        self._start(str(folder))
        self._verify()
        return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))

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

    def _verify(self) -> None:
        self._link.verify(added(team.on_each(self._outbox.checksums)))
