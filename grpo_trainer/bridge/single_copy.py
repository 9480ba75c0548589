"""The single-copy bridge: the trainer's parameters are the server's, so the optimizer step is the write."""

import logging

import torch
from transformers import PreTrainedModel

from grpo_trainer.bridge.attach import attach
from grpo_trainer.bridge.base import ProbedBridge
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import release_freed_memory, synchronize
from grpo_trainer.bridge.proofs import prove_shared
from grpo_trainer.bridge.stored import StoredWeights
from grpo_trainer.models import weightless_model
from grpo_trainer.wire.weights import Manifest, Sentinels, WeightVersion

log = logging.getLogger(__name__)


class SharedModel:
    def __init__(self, link: ServerLink, model_name: str) -> None:
        """Map the server's tensors. Whatever can be refused is refused here, which leaves the server as it was."""
        self._link = link
        self._model_name = model_name
        self._model = weightless_model(model_name, getattr(torch, link.served.dtype))
        attach(self._model, link.ask("export", Manifest))
        self._stored = StoredWeights(model_name, self._model)
        if link.pristine:
            self._stored.verify()

    def proved(self) -> PreTrainedModel:
        """The model, with the values of its files. The server is left paused."""
        link, model = self._link, self._model
        link.shares = True
        link.pause()
        if not link.pristine:
            log.warning(
                "an earlier trainer may have changed the server's weights; restoring them from %s", self._model_name
            )
            self._stored.restore()
        prove_shared(model.state_dict(), lambda: link.ask("sentinels", Sentinels))
        synchronize(model.device)
        parameters = list(model.parameters())
        log.info(
            "single-copy: mapped %d parameters (%.0f MB, %s, %s); the server saw the sentinels",
            *(len(parameters), sum(each.nbytes for each in parameters) / 1e6, link.served.dtype, model.device),
        )
        return model


class SingleCopyBridge(ProbedBridge):
    def __init__(self, link: ServerLink, shared: SharedModel) -> None:
        super().__init__(link, shared.proved())
        self._sync(self.version)
        release_freed_memory()

    def before_write(self) -> None:
        super().before_write()
        self._link.pause()

    def _deliver(self, version: WeightVersion) -> tuple[int, float]:
        synchronize(self.model.device)
        return 0, self._link.publish(version)
