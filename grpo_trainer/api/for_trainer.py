"""The routes that a trainer calls."""

import logging
import uuid
from functools import partial
from typing import Any

import msgspec

from grpo_trainer.api.diagnosis import why_no_batch
from grpo_trainer.api.evaluation import Evaluation
from grpo_trainer.api.state import State
from grpo_trainer.errors import Refused
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.weights import Claim, WeightVersion

log = logging.getLogger(__name__)


class ForTrainer:
    def __init__(self, state: State) -> None:
        self._state = state

    async def register(self, run: wire.Registration) -> dict[str, Any]:
        state = self._state
        earlier, earlier_run = state.queue.ledger.version, state.queue.ledger.run
        state.queue.register(run)
        state.trainer_heard = True
        changed = earlier_run and (earlier_run.batch_size, earlier_run.max_token_len) != (
            run.batch_size,
            run.max_token_len,
        )
        if changed and (names := [each.name for each in state.producers.alive() if each.asked or each.holds_seen]):
            log.warning("restart %s: Atropos environments keep the last run's batch size and length", ", ".join(names))
        state.stock.version_changed(earlier)
        state.evaluation, state.last_refusal = Evaluation(), None
        log.info("a trainer registered, with %d sequences a step", run.batch_size)
        state.changes.notify()
        return {"uuid": uuid.uuid4().int}

    async def batch(self, request: wire.BatchRequest) -> dict[str, Any]:
        state = self._state
        state.trainer_heard = True
        find = partial(self._batch_for, request)
        bodies = await state.changes.poll(find) if request.wait else find()
        if state.queue.ledger.run is None:
            return {"status": "error", "message": "No trainer has registered; call /register first.", "batch": []}
        if bodies is None:
            why = why_no_batch(state.queue, state.producers, state.pacing)
            return {"batch": None, "waiting_for": why + self._refusal_note()}
        return {"batch": [msgspec.Raw(body) for body in bodies]}

    async def acknowledge(self, acknowledgement: wire.Acknowledgement) -> None:
        state = self._state
        state.queue.require_attempt(acknowledgement.attempt)
        state.queue.acknowledge(acknowledgement.step)
        state.changes.notify()

    async def publish(self, version: WeightVersion) -> None:
        state = self._state
        earlier = state.queue.ledger.version
        state.queue.publish(version)
        state.stock.version_changed(earlier)
        state.changes.notify()

    async def evaluate(self, request: wire.EvaluationRequest) -> wire.EvaluationReply:
        state = self._state
        state.trainer_heard = True
        if request.evaluation_id != state.evaluation.id:
            state.evaluation = Evaluation(request.evaluation_id)
            state.changes.notify()
        if not await state.changes.poll(lambda: not self._evaluation_awaits()):
            return wire.EvaluationReply(None, self._evaluation_awaits())
        done, state.evaluation = state.evaluation, Evaluation()
        return wire.EvaluationReply(list(done.results.values()))

    async def finish(self, claim: Claim) -> None:
        state = self._state
        state.queue.require_attempt(claim.attempt)
        state.queue.finish()
        state.changes.notify()

    def _batch_for(self, request: wire.BatchRequest) -> list[bytes] | None:
        state = self._state
        queue = state.queue
        queue.require_attempt(request.attempt)
        if request.step not in (None, queue.ledger.step + 1):
            if again := queue.handed_out(request.step):
                return again
            raise Refused(
                409,
                f"The next batch is step {queue.ledger.step + 1}'s, and step {request.step}'s is not held.",
                code="step_not_held",
            )
        if bodies := state.pacing.take(acknowledged=request.step is None):
            state.changes.notify()
        return bodies

    def _evaluation_awaits(self) -> str | None:
        """Before the first batch nobody knows whether an environment will evaluate, so one must show itself."""
        state = self._state
        alive, ledger = state.producers.alive(), state.queue.ledger
        if ledger.run and ledger.step == ledger.run.starting_step and 0 < len(alive) < ledger.run.min_envs:
            return f"an environment, as only {len(alive)} of {ledger.run.min_envs} have registered"
        if owing := [each.name for each in alive if state.evaluation.is_owed_by(each)]:
            return f"the evaluation by {', '.join(owing)}"
        if not alive and not state.queue.waiting() and (ledger.run is None or ledger.step == ledger.run.starting_step):
            return f"an environment; start grpo-env{self._refusal_note()}"
        return None

    def _refusal_note(self) -> str:
        return f" (last refusal: {self._state.last_refusal})" if self._state.last_refusal else ""
