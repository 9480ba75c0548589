"""The rollout API's routes: Atropos's, and those that add versions, pacing and evaluation."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from grpo_trainer.api.producers import Producer, Producers
from grpo_trainer.api.queue import GroupQueue
from grpo_trainer.api.validation import size_problem
from grpo_trainer.errors import Refused
from grpo_trainer.net.routes import Route
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.weights import Claim, WeightVersion

log = logging.getLogger(__name__)

Found = TypeVar("Found")


class RolloutService:
    def __init__(self) -> None:
        self._queue = GroupQueue()
        self._producers = Producers()
        self._finished = False
        self._evaluation_id: str | None = None
        self._evaluations: dict[int, wire.EvaluationResult] = {}
        self._last_refusal: str | None = None
        self._changed = asyncio.Event()

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/", self.health),
            Route("GET", "/health", self.health),
            Route("GET", "/status", self.status),
            Route("GET", "/info", self.info),
            Route("GET", "/wandb_info", self.wandb_info),
            Route("POST", "/register", self.register, wire.Registration),
            Route("GET", "/batch", self.batch, wire.BatchRequest, cancellable=True),
            Route("POST", "/publish", self.publish, WeightVersion),
            Route("POST", "/evaluate", self.evaluate, wire.EvaluationRequest, cancellable=True),
            Route("POST", "/finish", self.finish, Claim),
            Route("POST", "/register-env", self.register_env, wire.EnvRegistration),
            Route("GET", "/status-env", self.status_env, wire.EnvReference),
            Route("POST", "/disconnect-env", self.disconnect_env, wire.EnvReference),
            Route("POST", "/reserve", self.reserve, wire.ReserveRequest, cancellable=True),
            Route("POST", "/scored_data", self.scored_data, wire.Group),
            Route("POST", "/scored_data_list", self.scored_data_list, list[wire.Group]),
            Route("POST", "/evaluation_result", self.evaluation_result, wire.EvaluationResult),
        ]

    # For anyone

    async def health(self) -> dict[str, Any]:
        return {"message": "grpo-api"}

    async def status(self) -> dict[str, Any]:
        queue = self._queue
        return {
            "current_step": queue.step,
            "queue_size": len(queue.groups),
            "weight_version": queue.version,
            "accepted": queue.accepted,
            "trained": queue.trained,
            "dropped": queue.dropped,
            "version_estimated": queue.estimated,
            "finished": self._finished,
        }

    async def info(self) -> dict[str, Any]:
        run = self._queue.run
        return {"batch_size": run.batch_size if run else -1, "max_token_len": run.max_token_len if run else -1}

    async def wandb_info(self) -> dict[str, Any]:
        run = self._queue.run
        # Atropos environments wait for ever on a null project.
        return {"group": run and (run.wandb_group or ""), "project": run and (run.wandb_project or "")}

    # For the trainer

    async def register(self, run: wire.Registration) -> dict[str, Any]:
        self._queue.register(run)
        self._finished, self._evaluation_id, self._last_refusal = False, None, None
        log.info("a trainer registered, with %d sequences a step", run.batch_size)
        self._notify()
        return {"uuid": uuid.uuid4().int}

    async def batch(self, request: wire.BatchRequest) -> wire.BatchReply:
        def take() -> list[wire.Group] | None:
            if request.attempt is not None:
                self._queue.require_attempt(request.attempt)
            return self._queue.take_batch()

        batch = await self._poll(take) if request.wait else take()
        if self._queue.run is None:
            return wire.BatchReply([], "a trainer to register", status="error")
        if batch is None:
            return wire.BatchReply(None, self._why_no_batch(self._queue.run))
        self._notify()
        return wire.BatchReply(batch)

    async def publish(self, version: WeightVersion) -> None:
        self._queue.publish(version)
        self._notify()

    async def evaluate(self, request: wire.EvaluationRequest) -> wire.EvaluationReply:
        if request.evaluation_id != self._evaluation_id:
            self._evaluation_id, self._evaluations = request.evaluation_id, {}
            self._notify()
        if not await self._poll(lambda: not self._evaluation_awaits()):
            return wire.EvaluationReply(None, self._evaluation_awaits())
        self._evaluation_id = None
        return wire.EvaluationReply(list(self._evaluations.values()))

    async def finish(self, claim: Claim) -> None:
        self._queue.require_attempt(claim.attempt)
        self._finished = True
        self._notify()

    # For environments

    async def register_env(self, settings: wire.EnvRegistration) -> wire.EnvAdmission:
        run = self._queue.run
        if run is None or self._finished:
            return wire.EnvAdmission("wait for trainer to start")
        self._require_fit(run, settings.group_size)
        producer = self._producers.register(settings)
        log.info("environment %s registered", producer.name)
        self._notify()
        return wire.EnvAdmission(
            "success",
            env_id=producer.env_id,
            wandb_name=producer.name,
            checkpoint_dir=run.checkpoint_dir,
            starting_step=self._queue.step,
            checkpoint_interval=run.save_checkpoint_interval,
            num_steps=run.num_steps,
        )

    async def status_env(self, reference: wire.EnvReference) -> dict[str, Any]:
        producer = self._producers.heard_from(reference.env_id)
        alive = self._producers.alive()
        return {
            "current_step": self._queue.step,
            "queue_size": self._queue.queued_sequences // producer.settings.group_size,
            "self_queue_size": sum(group.env_id == producer.env_id for group in self._queue.groups),
            "max_group_size": max(each.settings.group_size for each in alive),
            "unallocated_fraction": 1.0,
            "env_weight": 1 / len(alive),
        }

    async def disconnect_env(self, reference: wire.EnvReference) -> dict[str, Any]:
        known = self._producers.disconnect(reference.env_id)
        self._notify()
        return {"status": "success" if known else "failure"}

    async def reserve(self, request: wire.ReserveRequest) -> wire.Reservation:
        producer = self._producers.heard_from(request.env_id)
        producer.reserved.intersection_update(request.holding)
        return await self._poll(lambda: self._work_for(producer, request)) or wire.Reservation([], -1)

    async def scored_data(self, group: wire.Group) -> dict[str, Any]:
        await self.scored_data_list([group])
        return {"status": "received"}

    async def scored_data_list(self, groups: list[wire.Group]) -> dict[str, Any]:
        try:
            self._queue.add(groups)
        except Refused as refusal:
            self._last_refusal = str(refusal)
            raise
        finally:
            for group in groups:
                self._producers.release(group.group_id)
            self._notify()
        return {"status": "received", "groups_processed": len(groups)}

    async def evaluation_result(self, result: wire.EvaluationResult) -> None:
        if result.evaluation_id == self._evaluation_id:
            self._evaluations[result.env_id] = result
            self._notify()

    def _work_for(self, producer: Producer, request: wire.ReserveRequest) -> wire.Reservation | None:
        run = self._queue.run
        assert run is not None, "an environment is admitted only after a trainer"
        if self._finished:
            return wire.Reservation([], run.max_token_len, finished=True)
        self._require_fit(run, producer.settings.group_size)
        if self._owes_evaluation(producer):
            begun = request.evaluating == self._evaluation_id
            return None if begun else wire.Reservation([], run.max_token_len, self._evaluation_id)
        granted = self._producers.reserve(producer, self._queue.room(), request.limit)
        return wire.Reservation(granted, run.max_token_len) if granted else None

    def _require_fit(self, run: wire.Registration, group_size: int) -> None:
        if problem := size_problem(run, group_size):
            self._last_refusal = problem
            raise Refused(422, problem)

    def _owes_evaluation(self, producer: Producer) -> bool:
        asked = self._evaluation_id is not None and producer.settings.evaluates
        return asked and producer.env_id not in self._evaluations

    def _evaluation_awaits(self) -> str | None:
        """Before the first batch nobody knows whether an environment will evaluate, so one must show itself."""
        alive = self._producers.alive()
        if owing := [each.name for each in alive if self._owes_evaluation(each)]:
            return f"the evaluation by {', '.join(owing)}"
        run = self._queue.run
        if not alive and not self._queue.groups and (run is None or self._queue.step == run.starting_step):
            return f"an environment; start grpo-env{self._refusal_note()}"
        return None

    def _why_no_batch(self, run: wire.Registration) -> str:
        names = ", ".join(each.name for each in self._producers.alive()) or "no live environment"
        dropped = ", ".join(f"{count} {reason}" for reason, count in self._queue.dropped.items())
        return (
            f"a batch: {self._queue.queued_sequences} of {run.batch_size} sequences are queued, from {names}"
            + (f"; groups dropped so far: {dropped}" if dropped else "")
            + self._refusal_note()
        )

    def _refusal_note(self) -> str:
        return f" (last refusal: {self._last_refusal})" if self._last_refusal else ""

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _poll(self, look: Callable[[], Found]) -> Found:
        """Look again after each change, until something is found or the long poll's time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(wire.LONG_POLL_SECONDS):
                while not (found := look()):
                    await self._changed.wait()
                return found
        return look()
