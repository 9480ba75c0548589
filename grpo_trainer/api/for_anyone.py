"""The routes that show the API's state, and the one that erases it."""

import logging
from typing import Any

import msgspec

from grpo_trainer.api.metrics import metrics_text
from grpo_trainer.api.state import State
from grpo_trainer.wire import rollouts as wire

log = logging.getLogger(__name__)

_LISTS_OF_AN_EMPTY_EXAMPLE = (
    "tokens masks scores advantages ref_logprobs generation_params inference_logprobs messages images"
)


class ForAnyone:
    def __init__(self, state: State) -> None:
        self._state = state

    async def health(self) -> wire.Greeting:
        return wire.Greeting(wire.API_NAME)

    async def status(self) -> wire.QueueStatus:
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
        return metrics_text(await self.status())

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
        return "Reset successful"
