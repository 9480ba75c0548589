"""The rollout API's account of itself: /status and its kin, /metrics, and why there is no batch."""

import json
import logging
from collections.abc import Iterator
from typing import Any

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from grpo_trainer.rollout_api.pacing import Pacing
from grpo_trainer.rollout_api.producers import Producers
from grpo_trainer.rollout_api.queue import DROP_REASONS, GroupQueue
from grpo_trainer.rollout_api.state import State
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.rollouts import QueueStatus

log = logging.getLogger(__name__)


_LISTS_OF_AN_EMPTY_EXAMPLE = (
    "tokens masks scores advantages ref_logprobs generation_params inference_logprobs messages images"
)
CONTENT_TYPE = "text/plain; version=0.0.4"
FRUITLESS_SECONDS = 5.0


class ForAnyone:
    """The handlers that need no registration."""

    def __init__(self, state: State) -> None:
        self._state = state

    async def health(self) -> wire.Greeting:
        return wire.Greeting(wire.API_NAME)

    async def status(self) -> str:
        """People read it in a terminal, so all but printable ASCII is escaped: clients choose the names in it."""
        return json.dumps(msgspec.to_builtins(self._status()), separators=(",", ":"))

    def _status(self) -> wire.QueueStatus:
        state = self._state
        ledger, waiting = state.queue.ledger, sum(state.queue.waiting().values())
        return wire.QueueStatus(
            current_step=ledger.step,
            queue_size=waiting,
            weight_version=ledger.version,
            finished=ledger.finished,
            accepted=ledger.accepted,
            trained=ledger.trained,
            queued=waiting + state.queue.unacknowledged(),
            dropped=ledger.dropped,
            version_estimated=ledger.estimated,
            duplicates=ledger.duplicates,
            replayed=ledger.replayed,
            environments=[each.name for each in state.producers.alive()],
        )

    async def metrics(self) -> str:
        return metrics_text(self._status())

    async def info(self) -> wire.RunInfo:
        run = self._state.queue.ledger.run
        return wire.RunInfo(run.batch_size, run.max_token_len) if run else wire.RunInfo(-1, -1)

    async def wandb_info(self) -> dict[str, Any]:
        run = self._state.queue.ledger.run
        # Atropos environments wait for ever on a null project.
        return {"group": run and (run.wandb_group or ""), "project": run and (run.wandb_project or "")}

    async def latest_example(self) -> Any:
        state = self._state
        stored = None if state.latest else state.queue.newest()
        return state.latest or (
            msgspec.Raw(stored) if stored else {key: [] for key in _LISTS_OF_AN_EMPTY_EXAMPLE.split()}
        )

    async def reset_data(self) -> str:
        self._state.reset()
        log.warning("/reset_data erased the queue and every registration")
        await self._state.sweep()
        return "Reset successful"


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


def why_no_batch(queue: GroupQueue, producers: Producers, pacing: Pacing) -> str:
    """Tell a waiting trainer what is missing."""
    needed, queued, alive = queue.fresh_per_batch(), queue.waiting_episodes(), producers.alive()
    reasons = [f"{queued} of {needed} episodes are queued"]
    if not alive:
        reasons.append("there is no live environment; start one")

    queued_sizes = {size for _, size in queue.waiting()}
    offered = {each.settings.group_size for each in alive}
    if queue.lacking(offered) is None and (offered or queued >= needed):
        sizes = " and ".join(map(str, sorted(queued_sizes | offered)))
        reasons.append(f"groups of {sizes} cannot add up to {needed}; change the group size or the batch size")

    owed = pacing.minimums(needed)
    for producer in alive:
        if producer.unanswered_seconds > FRUITLESS_SECONDS:
            reasons.append(
                f"{producer.name} has posted nothing for {producer.unanswered_seconds:.0f} s; it may be slow, or be "
                "discarding every group, as Atropos environments do with tied rewards and overlong sequences"
            )
        elif queue.waiting_episodes(producer.env_id) < owed.get(producer.env_id, 0):
            reasons.append(f"{producer.name} has yet to deliver its minimum share")
        elif producer.reserved or producer.asked:
            reasons.append(f"{producer.name} is sampling")
    if dropped := queue.ledger.dropped:
        reasons.append("groups dropped so far: " + ", ".join(f"{count} {why}" for why, count in dropped.items()))
    return "a batch: " + "; ".join(reasons)
