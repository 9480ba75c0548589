"""The single-copy bridge: the trainer's parameters are the server's, so the optimizer step is the write."""

import logging
import time

import torch

from grpo_trainer.bridge.attach import attach, weightless_model
from grpo_trainer.bridge.interface import SyncReport
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import release_freed_memory, synchronize
from grpo_trainer.bridge.proofs import Probe, prove_shared
from grpo_trainer.bridge.stored import StoredWeights
from grpo_trainer.wire.weights import Manifest, Sentinels, WeightVersion

log = logging.getLogger(__name__)


class SingleCopyBridge:
    def __init__(self, link: ServerLink, model_name: str, pristine: bool) -> None:
        self._link = link
        self._paused_at: float | None = None
        self._pausing_seconds = 0.0
        self.model = weightless_model(model_name, getattr(torch, link.served.dtype)).eval()  # No dropout in a ratio.
        attach(self.model, link.ask("export", Manifest))
        self._probe = Probe(link, self.model)

        # Whatever can be refused is refused before the pause, which leaves the server as it was.
        stored = StoredWeights(model_name, self.model)
        if pristine:
            stored.verify()
        else:
            stored.require_restorable()
        self.before_write()
        if not pristine:
            log.warning("an earlier trainer changed the server's weights; restoring them from %s", model_name)
            stored.restore()
        prove_shared(self.model.state_dict(), lambda: link.ask("sentinels", Sentinels))
        report = self._publish(WeightVersion(link.attempt, 0))
        release_freed_memory()

        parameters = list(self.model.parameters())
        log.info(
            "single-copy: mapped %d parameters (%.0f MB, %s, %s); the server saw the sentinels; probe gap %.1e",
            len(parameters),
            sum(each.nbytes for each in parameters) / 1e6,
            link.served.dtype,
            self.model.device,
            report.probe_gap,
        )

    def before_write(self) -> None:
        if self._paused_at is None:
            self._paused_at = time.monotonic()
            self._link.ask("pause")
            self._pausing_seconds = time.monotonic() - self._paused_at

    def publish(self) -> SyncReport:
        return self._publish(self.version.next())

    def _publish(self, version: WeightVersion) -> SyncReport:
        assert self._paused_at is not None, "before_write() comes first"
        synchronize(self.model.device)
        written_at = time.monotonic()
        self._link.publish(version)
        pause_seconds = time.monotonic() - self._paused_at
        self.version, self._paused_at = version, None
        gap = self._probe.check()
        return SyncReport(0, self._pausing_seconds + time.monotonic() - written_at, pause_seconds, gap)
