"""The single-copy bridge: the trainer's parameters are the server's, so the optimizer step is the write."""

import logging

from transformers import PreTrainedModel

from grpo_trainer.bridge.attach import Attachment
from grpo_trainer.bridge.base import ProbedBridge
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import release_freed_memory
from grpo_trainer.bridge.proofs import require_seen
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.ranks import team
from grpo_trainer.wire.weights import Manifest, Sentinels, WeightVersion

log = logging.getLogger(__name__)


class SharedModel:
    def __init__(self, link: ServerLink, model_name: str) -> None:
        """Map the server's tensors. Whatever can be refused is refused here, which leaves the server as it was."""
        self._link = link
        self._model_name = model_name
        self.attachment = team.keep(Attachment, model_name, link.served.dtype, link.ask("export", list[Manifest]))
        if link.pristine:
            team.everywhere(self.attachment.verify)

    def proved(self) -> PreTrainedModel:
        """The model, with the values of its files. The server is left paused."""
        link, attachment = self._link, self.attachment
        link.shares = True
        link.pause()
        if not link.pristine:
            log.warning(
                "an earlier trainer may have changed the server's weights; restoring them from %s", self._model_name
            )
        team.everywhere(attachment.load, not link.pristine)
        written = team.on_each(attachment.mark)
        try:
            seen = link.ask("sentinels", list[Sentinels])
        finally:
            team.everywhere(attachment.unmark)
        require_seen(written, seen)
        model = team.keep(getattr, attachment, "model")
        parameters = list(model.parameters())
        log.info(
            "single-copy: mapped %d parameters (%.0f MB, %s, %s) of %d worker(s); the server saw the sentinels",
            *(len(parameters), sum(each.numel() * each.element_size() for each in parameters) / 1e6),
            *(link.served.dtype, model.device, len(seen)),
        )
        return model


class SingleCopyBridge(ProbedBridge):
    def __init__(self, servers: Servers, shared: SharedModel) -> None:
        super().__init__(servers, shared.proved())
        self._attachment = shared.attachment
        self._sync(self.version)
        release_freed_memory()

    def before_write(self) -> None:
        super().before_write()
        self._servers.each(ServerLink.pause)

    def _deliver(self, version: WeightVersion) -> int:
        team.everywhere(self._attachment.complete_write)
        return 0
