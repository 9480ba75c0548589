"""/status, in Prometheus's format. The figures are the stored ones, so a restart does not set a counter back."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from grpo_trainer.api.queue import DROP_REASONS
from grpo_trainer.wire.rollouts import QueueStatus

CONTENT_TYPE = "text/plain; version=0.0.4"


def metrics_text(status: QueueStatus) -> str:
    return generate_latest(_StatusCollector(status)).decode()


class _StatusCollector(Collector):
    def __init__(self, status: QueueStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for name, meaning, count in (
            ("accepted", "Groups that were posted, without retries.", status.accepted),
            ("trained", "Fresh groups that were trained on.", status.trained),
            ("replayed", "Groups that were trained on again.", status.replayed),
            ("duplicate", "Groups that were taken for a retry.", status.duplicates),
            ("version_estimated", "Groups that came without a weight version.", status.version_estimated),
        ):
            yield CounterMetricFamily(f"grpo_api_groups_{name}", meaning, count)

        dropped = CounterMetricFamily("grpo_api_groups_dropped", "Groups that were dropped.", labels=["reason"])
        for reason in DROP_REASONS:  # From zero, or a rate would miss the first drop.
            dropped.add_metric([reason], status.dropped.get(reason, 0))
        yield dropped

        version = status.weight_version.number if status.weight_version else None
        for name, meaning, value in (
            ("groups_waiting", "Groups that wait for a batch.", status.queue_size),
            ("groups_queued", "Groups that wait for a batch, or for its acknowledgement.", status.queued),
            ("step", "The last step whose batch was handed out.", status.current_step),
            ("weight_version", "The number of the last published weights.", version),
            ("live_environments", "Environments that have called lately.", len(status.environments)),
            ("finished", "1 once the trainer has finished its run.", status.finished),
        ):
            yield GaugeMetricFamily(f"grpo_api_{name}", meaning, value)
