"""The restart bridge: the trainer owns the server, and starts it again on each new version."""

import logging
import shutil
import time
from contextlib import ExitStack

from grpo_trainer.base.devices import release_cached_gpu_memory
from grpo_trainer.base.processes import stop
from grpo_trainer.base.signals import raise_if_stopping
from grpo_trainer.bridge.common.checksums import added
from grpo_trainer.bridge.trainer.bridge import Bridge
from grpo_trainer.bridge.trainer.broadcast import BucketPacker
from grpo_trainer.bridge.trainer.servers import Servers
from grpo_trainer.config.derived import owned_server
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.model.model import Model
from grpo_trainer.runs.roles import require_running, start_role
from grpo_trainer.wire.weights import WeightVersion

log = logging.getLogger(__name__)


class OwnedServer:
    """A server that the trainer has started, and is attached to."""

    def __init__(self, servers: Servers, config: TrainConfig, stack: ExitStack) -> None:
        self._config = owned_server(config)
        self._logs, self.folder = config.records.save_path / "logs", config.records.save_path / ".served"
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self._running = stack.enter_context(ExitStack())
        self.link = servers.lone_link()
        self.start(config.model_name)

    def start(self, model: str) -> None:
        """Until a trainer has verified its weights it answers 503, so no rollout is without a version."""
        log.info("starting grpo-serve on %s; it logs to %s", model, self._logs / "serve.log")
        config = self._config.with_flags(model_name=model)
        self._child = start_role("serve", config, self._logs, flags=["--awaits-trainer"])
        self._running.callback(stop, [self._child])
        self.link.wait_for(model, self._check_while_starting)
        self._running.enter_context(self.link.attached())

    def stop(self) -> None:
        """End the server. It counts as paused until its successor publishes."""
        self.link.paused_at = time.monotonic()
        self._running.close()

    def require_running(self) -> None:
        require_running("serve", self._child)

    def _check_while_starting(self) -> None:
        """A start can take minutes, which a stop may not have."""
        raise_if_stopping()
        self.require_running()


class RestartBridge(Bridge):
    """Saves the model, and starts the server on the files."""

    def __init__(self, servers: Servers, model: Model, server: OwnedServer) -> None:
        super().__init__(servers, model)
        self._server = server
        self._packer = model.ranks.create(BucketPacker, model)

    def open(self) -> None:
        """The server has just loaded the same files as the trainer."""
        self._verify()
        self._server.link.publish(self.version)
        self.model.version = self.version
        self._probe.check(self._servers)

    def check(self) -> None:
        self._server.require_running()

    def _stage(self, version: WeightVersion) -> int:
        shutil.rmtree(self._server.folder / "next", ignore_errors=True)  # A trainer that was killed may have left one.
        self.model.save(self._server.folder / "next")
        return 0

    def _pause(self) -> None:
        self._server.stop()

    def _deliver(self) -> int:
        # The path is in the key of vLLM's compile cache, so every version is served from the same one.
        saved, served = self._server.folder / "next", self._server.folder / "model"
        for older in set(self._server.folder.iterdir()) - {saved}:
            shutil.rmtree(older)
        saved.rename(served)
        release_cached_gpu_memory()
        self._server.start(str(served))
        self._verify()
        return sum(file.stat().st_size for file in served.glob("*.safetensors"))

    def _verify(self) -> None:
        self._server.link.verify(added(self.model.ranks.run_and_gather(self._packer.checksums)))
