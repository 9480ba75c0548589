"""The bridges that copy every weight: by broadcast, or to a colocated server that sleeps while the trainer steps."""

from contextlib import ExitStack, closing

import torch
from transformers import PreTrainedModel

from grpo_trainer.bridge.base import ProbedBridge
from grpo_trainer.bridge.checksums import checksums
from grpo_trainer.bridge.interface import SyncReport
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import release_cached_gpu_memory
from grpo_trainer.bridge.placement import place, trainer_devices
from grpo_trainer.bridge.sender import Sender
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.models import distinct_tensors, load_model
from grpo_trainer.wire.transfers import SLEEP_PATH, WAKE_PATH, Sleep, Wake
from grpo_trainer.wire.weights import WeightVersion


class BroadcastBridge(ProbedBridge):
    def __init__(self, link: ServerLink, config: TrainConfig, held: ExitStack) -> None:
        devices = trainer_devices(link.workers, beside_server=config.colocate)
        model: PreTrainedModel = load_model(config.model_name, getattr(torch, link.served.dtype))
        super().__init__(link, model)
        self._sender = held.enter_context(closing(Sender(link, distinct_tensors(model), devices[0], config)))
        self.before_step()
        place(model, devices, config)
        self._sync(self.version)  # Whatever the server held, it now holds this trainer's model.

    def _deliver(self, version: WeightVersion) -> tuple[int, float]:
        tensors = distinct_tensors(self.model)
        sums = checksums(tensors)
        self._make_ready()
        return self._sender.send(tensors, sums), self._link.publish(version)

    def _make_ready(self) -> None:
        self._link.pause()


class ColocatedBridge(BroadcastBridge):
    def before_step(self) -> None:
        if not self._link.paused:
            self._link.pause(SLEEP_PATH, Sleep(2, self._link.attempt))

    def publish(self) -> SyncReport:
        if self._link.paused and not self.unpublished:  # The sleep discarded them, so the same version goes again.
            return self._sync(self.version)
        return super().publish()

    def _make_ready(self) -> None:
        self.before_step()
        release_cached_gpu_memory()
        self._link.post(WAKE_PATH, Wake("weights", self._link.attempt))  # The publish wakes the cache.
