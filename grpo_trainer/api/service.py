"""The rollout API's routes: Atropos's, and those that add versions, acknowledgements, pacing and evaluation."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgspec

from grpo_trainer.api.diagnosis import why_no_batch
from grpo_trainer.api.evaluation import Evaluation
from grpo_trainer.api.pacing import Pacing
from grpo_trainer.api.producers import Producer, Producers
from grpo_trainer.api.queue import GroupQueue
from grpo_trainer.api.stock import StockPacing
from grpo_trainer.api.store import Store
from grpo_trainer.config.options import QueueOptions
from grpo_trainer.errors import Refused
from grpo_trainer.net.routes import Route
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.validation import size_problem
from grpo_trainer.wire.weights import Claim, WeightVersion

log = logging.getLogger(__name__)

Found = TypeVar("Found")
Json = dict[str, Any]

_LISTS_OF_AN_EMPTY_EXAMPLE = (
    "tokens masks scores advantages ref_logprobs generation_params inference_logprobs messages images"
)


class RolloutService:
    _last_refusal: str | None

    def __init__(self, store: Store, options: QueueOptions) -> None:
        self._store = store
        self._options = options
        self._changed = asyncio.Event()
        self._load()

    def routes(self) -> list[Route]:
        route = partial(Route, lenient=True)
        return [
            route("GET", "/", self.health),
            route("GET", "/health", self.health),
            route("GET", "/status", self.status),
            route("GET", "/info", self.info),
            route("GET", "/wandb_info", self.wandb_info),
            route("GET", "/latest_example", self.latest_example),
            route("GET", "/reset_data", self.reset_data, content_type="text/plain"),
            route("POST", "/register", self.register, wire.Registration),
            route("GET", "/batch", self.batch, wire.BatchRequest, cancellable=True),
            route("POST", "/acknowledge", self.acknowledge, wire.Acknowledgement),
            route("POST", "/publish", self.publish, WeightVersion),
            route("POST", "/evaluate", self.evaluate, wire.EvaluationRequest, cancellable=True),
            route("POST", "/finish", self.finish, Claim),
            route("POST", "/register-env", self.register_env, wire.EnvRegistration),
            route("GET", "/status-env", self.status_env, wire.EnvReference),
            route("POST", "/disconnect-env", self.disconnect_env, wire.EnvReference),
            route("POST", "/reserve", self.reserve, wire.ReserveRequest, cancellable=True),
            route("POST", "/scored_data", self.scored_data, wire.Group),
            route("POST", "/scored_data_list", self.scored_data_list, list[wire.Group]),
            route("POST", "/evaluation_result", self.evaluation_result, wire.EvaluationResult),
        ]

    # For anyone

    async def health(self) -> wire.Greeting:
        return wire.Greeting(wire.API_NAME)

    async def status(self) -> Json:
        ledger, waiting = self._queue.ledger, sum(self._queue.waiting().values())
        return {
            "current_step": ledger.step,
            "queue_size": waiting,
            "weight_version": ledger.version,
            "finished": ledger.finished,
            "accepted": ledger.accepted,
            "trained": ledger.trained,
            "queued": waiting + self._queue.unacknowledged(),
            "dropped": ledger.dropped,
            "version_estimated": ledger.estimated,
            "duplicates": ledger.duplicates,
            "replayed": ledger.replayed,
            "environments": [each.name for each in self._producers.alive()],
        }

    async def info(self) -> wire.RunInfo:
        run = self._queue.ledger.run
        return wire.RunInfo(run.batch_size, run.max_token_len) if run else wire.RunInfo(-1, -1)

    async def wandb_info(self) -> Json:
        run = self._queue.ledger.run
        # Atropos environments wait for ever on a null project.
        return {"group": run and (run.wandb_group or ""), "project": run and (run.wandb_project or "")}

    async def latest_example(self) -> Any:
        stored = None if self._latest else self._queue.newest()
        return self._latest or (
            msgspec.Raw(stored) if stored else {key: [] for key in _LISTS_OF_AN_EMPTY_EXAMPLE.split()}
        )

    async def reset_data(self) -> str:
        self._store.erase()
        self._load()
        log.warning("/reset_data erased the queue and every registration")
        return "Reset successful"

    # For the trainer

    async def register(self, run: wire.Registration) -> Json:
        earlier, earlier_run = self._queue.ledger.version, self._queue.ledger.run
        self._queue.register(run)
        self._trainer_heard = True
        changed = earlier_run and (earlier_run.batch_size, earlier_run.max_token_len) != (
            run.batch_size,
            run.max_token_len,
        )
        if changed and (names := [each.name for each in self._producers.alive() if each.asked or each.holds_seen]):
            log.warning("restart %s: Atropos environments keep the last run's batch size and length", ", ".join(names))
        self._stock.version_changed(earlier)
        self._evaluation, self._last_refusal = Evaluation(), None
        log.info("a trainer registered, with %d sequences a step", run.batch_size)
        self._notify()
        return {"uuid": uuid.uuid4().int}

    async def batch(self, request: wire.BatchRequest) -> Json:
        self._trainer_heard = True
        find = partial(self._batch_for, request)
        bodies = await self._poll(find) if request.wait else find()
        if self._queue.ledger.run is None:
            return {"status": "error", "message": "No trainer has registered; call /register first.", "batch": []}
        if bodies is None:
            why = why_no_batch(self._queue, self._producers, self._pacing)
            return {"batch": None, "waiting_for": why + self._refusal_note()}
        return {"batch": [msgspec.Raw(body) for body in bodies]}

    async def acknowledge(self, acknowledgement: wire.Acknowledgement) -> None:
        self._queue.require_attempt(acknowledgement.attempt)
        self._queue.acknowledge(acknowledgement.step)
        self._notify()

    async def publish(self, version: WeightVersion) -> None:
        earlier = self._queue.ledger.version
        self._queue.publish(version)
        self._stock.version_changed(earlier)
        self._notify()

    async def evaluate(self, request: wire.EvaluationRequest) -> wire.EvaluationReply:
        self._trainer_heard = True
        if request.evaluation_id != self._evaluation.id:
            self._evaluation = Evaluation(request.evaluation_id)
            self._notify()
        if not await self._poll(lambda: not self._evaluation_awaits()):
            return wire.EvaluationReply(None, self._evaluation_awaits())
        done, self._evaluation = self._evaluation, Evaluation()
        return wire.EvaluationReply(list(done.results.values()))

    async def finish(self, claim: Claim) -> None:
        self._queue.require_attempt(claim.attempt)
        self._queue.finish()
        self._notify()

    # For environments

    async def register_env(self, settings: wire.EnvRegistration) -> wire.EnvAdmission:
        ledger, run = self._queue.ledger, self._queue.ledger.run
        # A stored run may be a dead one, and an Atropos environment would keep its settings for good.
        if run is None or ledger.finished or (ledger.version and not self._trainer_heard):
            return wire.EnvAdmission("wait for trainer to start")
        producer = self._producers.register(settings)
        log.info("environment %s registered", producer.name)
        self._notify()
        return wire.EnvAdmission(
            "success",
            env_id=producer.env_id,
            wandb_name=producer.name,
            checkpoint_dir=run.checkpoint_dir,
            starting_step=ledger.step,
            checkpoint_interval=run.save_checkpoint_interval,
            num_steps=run.num_steps,
        )

    async def status_env(self, reference: wire.EnvReference) -> wire.EnvStatus:
        return self._stock.status(self._producers.heard_from(reference.env_id))

    async def disconnect_env(self, reference: wire.EnvReference) -> Json:
        known = self._producers.disconnect(reference.env_id)
        self._notify()
        return {"status": "success" if known else "failure"}

    async def reserve(self, request: wire.ReserveRequest) -> wire.Reservation:
        producer = self._producers.heard_from(request.env_id)
        producer.asked = False
        # Its own list is the truth, which also restores its reservations after a restart.
        producer.reserved = {each for each in request.holding if not self._queue.receipts.has_id(producer.env_id, each)}
        return await self._poll(lambda: self._work_for(producer, request)) or wire.Reservation([], -1)

    async def scored_data(self, group: wire.Group) -> Json:
        self._accept([group])
        odd = self._odd_sequences(group)
        return {"status": "received"} if odd is None else {"status": "buffered", "buffer_size": odd}

    async def scored_data_list(self, groups: list[wire.Group]) -> Json:
        self._accept(groups)
        odd = [count for count in map(self._odd_sequences, groups) if count is not None]
        buffered = {"buffered": len(odd), "last_buffer_size": odd[-1]} if odd else {}
        return {"status": "received", "groups_processed": len(groups)} | buffered

    async def evaluation_result(self, result: wire.EvaluationResult) -> None:
        self._evaluation.record(result)
        self._notify()

    def _load(self) -> None:
        self._queue = GroupQueue(self._store, self._options)
        self._producers = Producers(self._store)
        self._pacing = Pacing(self._queue, self._producers)
        self._stock = StockPacing(self._queue, self._producers, self._pacing)
        self._evaluation = Evaluation()
        self._trainer_heard = False
        self._latest: wire.Group | None = None
        self._last_refusal = None

    def _batch_for(self, request: wire.BatchRequest) -> list[bytes] | None:
        queue = self._queue
        queue.require_attempt(request.attempt)
        if request.step not in (None, queue.ledger.step + 1):
            if again := queue.handed_out(request.step):
                return again
            raise Refused(
                409, f"The next batch is step {queue.ledger.step + 1}'s, and step {request.step}'s is not held."
            )
        if bodies := self._pacing.take(acknowledged=request.step is None):
            self._notify()
        return bodies

    def _accept(self, groups: list[wire.Group]) -> None:
        for group in groups:
            if producer := self._producers.find(group.env_id):
                group.env_name = producer.settings.desired_name or producer.name
        try:
            self._queue.add(groups, self._stock.begun_under())
        except Refused as refusal:
            self._note_refusal(refusal)
            raise
        for group in groups:
            self._latest = group
            if producer := self._producers.find(group.env_id):
                self._producers.heard_from(producer.env_id).unanswered_seconds = 0.0
                producer.reserved.discard(group.group_id)
        self._notify()

    def _odd_sequences(self, group: wire.Group) -> int | None:
        """Atropos reports how far groups of another size than the registered one are from adding up to it."""
        producer = self._producers.find(group.env_id)
        if producer is None or len(group.tokens) == producer.settings.group_size:
            return None
        return self._queue.waiting_sequences(producer.env_id) % producer.settings.group_size

    def _work_for(self, producer: Producer, request: wire.ReserveRequest) -> wire.Reservation | None:
        ledger, run = self._queue.ledger, self._queue.ledger.run
        if run is None:  # Reset in mid-poll.
            return None
        attempt = ledger.version.attempt if ledger.version else None
        work = wire.Reservation([], run.max_token_len, attempt, finished=ledger.finished)
        work.version_number = ledger.version.number if ledger.version else 0
        if work.finished:
            return work
        if problem := size_problem(run.batch_size, producer.settings.group_size):
            self._producers.disconnect(producer.env_id)
            raise self._note_refusal(Refused(422, problem))
        if request.seed is not None and request.attempt != attempt:  # It drops its work in hand, and asks again.
            work.data_position = self._producers.claim_position(producer, request.seed, ledger.data_positions)
            return work
        producer.seed = request.seed
        if self._evaluation.is_owed_by(producer):
            work.evaluation_id = self._evaluation.id
            return None if request.evaluating == work.evaluation_id else work
        work.group_ids = self._pacing.reserve(producer, request.limit)
        return work if work.group_ids else None

    def _evaluation_awaits(self) -> str | None:
        """Before the first batch nobody knows whether an environment will evaluate, so one must show itself."""
        alive, ledger = self._producers.alive(), self._queue.ledger
        if ledger.run and ledger.step == ledger.run.starting_step and 0 < len(alive) < ledger.run.min_envs:
            return f"an environment, as only {len(alive)} of {ledger.run.min_envs} have registered"
        if owing := [each.name for each in alive if self._evaluation.is_owed_by(each)]:
            return f"the evaluation by {', '.join(owing)}"
        if not alive and not self._queue.waiting() and (ledger.run is None or ledger.step == ledger.run.starting_step):
            return f"an environment; start grpo-env{self._refusal_note()}"
        return None

    def _note_refusal(self, refusal: Refused) -> Refused:
        """Atropos's clients log only the status, so the reason goes to our log and to the waiting trainer."""
        if self._last_refusal is None:
            log.warning("refused an environment's request: %s", refusal)
        self._last_refusal = str(refusal)
        return refusal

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
