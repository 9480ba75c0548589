"""The bridge of a trainer that has no server, as under SFT with nothing to sample."""

from grpo_trainer.bridge.trainer.bridge import Bridge, SyncReport
from grpo_trainer.wire.weights import WeightVersion


class ServerlessBridge(Bridge):
    """Counts the versions, which checkpoints and metrics record, and sends nothing."""

    def holds_weights(self) -> bool:
        """Each rank holds the whole of an adapter."""
        return bool(self.model.spec.lora) or super().holds_weights()

    def _sync(self, version: WeightVersion) -> SyncReport:
        self.version = self.model.version = version
        return SyncReport()

    def _deliver(self) -> int:
        return 0
