"""The rollout API's routes: Atropos's, and those that add versions, acknowledgements, pacing and evaluation."""

import logging
import uuid
from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec

from grpo_trainer.config.options import QueueOptions
from grpo_trainer.errors import Refused, listed
from grpo_trainer.net.routes import Route, Write
from grpo_trainer.rollout_api.producers import Producer
from grpo_trainer.rollout_api.state import PendingEvaluation, State
from grpo_trainer.rollout_api.status import CONTENT_TYPE, ForAnyone, why_no_batch
from grpo_trainer.rollout_api.store import Store
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.atropos import BatchReply, Post, PostedGroup, read_post, read_posts
from grpo_trainer.wire.posted_checks import size_problem
from grpo_trainer.wire.ties import TieHistory
from grpo_trainer.wire.weights import Claim, WeightVersion

log = logging.getLogger(__name__)

PAGE_BYTES = 2 * 2**20
"""A page of a batch ends with the group that takes it past this."""


class RolloutService:
    """All of the rollout API's routes, over one state."""

    def __init__(self, store: Store, options: QueueOptions) -> None:
        self._state = State(store, options)

    def routes(self) -> list[Route]:
        anyone, trainer, environments = ForAnyone(self._state), ForTrainer(self._state), ForEnvironments(self._state)
        route = partial(Route, lenient=True)
        return [
            route("GET", "/", anyone.health),
            route("GET", "/health", anyone.health),
            route("GET", "/status", anyone.status),
            route("GET", "/metrics", anyone.metrics, content_type=CONTENT_TYPE),
            route("GET", "/info", anyone.info),
            route("GET", "/wandb_info", anyone.wandb_info),
            route("GET", "/latest_example", anyone.latest_example),
            route("GET", "/reset_data", anyone.reset_data, content_type="text/plain"),
            route("POST", "/register", trainer.register, wire.Registration),
            route("GET", "/batch", trainer.batch, wire.BatchRequest, cancellable=True, streams=True),
            route("GET", "/image", trainer.image, wire.ImageRequest),
            route("POST", "/acknowledge", trainer.acknowledge, wire.Acknowledgement),
            route("POST", "/publish", trainer.publish, WeightVersion),
            route("POST", "/evaluate", trainer.evaluate, wire.EvaluationRequest, cancellable=True),
            route("POST", "/finish", trainer.finish, Claim),
            route("POST", "/register-env", environments.register_env, wire.EnvRegistration),
            route("GET", "/status-env", environments.status_env, wire.EnvReference),
            route("POST", "/disconnect-env", environments.disconnect_env, wire.EnvReference),
            route("POST", "/reserve", environments.reserve, wire.ReserveRequest, cancellable=True),
            route("POST", "/scored_data", environments.scored_data, bytes),
            route("POST", "/scored_data_list", environments.scored_data_list, bytes),
            route("POST", "/evaluation_result", environments.evaluation_result, wire.EvaluationResult),
        ]


class ForEnvironments:
    """The handlers that environments call."""

    def __init__(self, state: State) -> None:
        self._state = state

    async def register_env(self, settings: wire.EnvRegistration) -> wire.EnvAdmission:
        state = self._state
        ledger, run = state.queue.ledger, state.queue.ledger.run
        # A stored run may be a dead one, and an Atropos environment would keep its settings for good.
        if run is None or ledger.finished or (ledger.version and not state.trainer_heard):
            return wire.EnvAdmission("wait for trainer to start")
        producer = state.producers.register(settings)
        log.info("environment %s registered", producer.name)
        state.polls.notify()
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
        return self._state.atropos_pacing.status(self._state.producers.heard_from(reference.env_id))

    async def disconnect_env(self, reference: wire.EnvReference) -> dict[str, Any]:
        known = self._state.producers.disconnect(reference.env_id)
        self._state.polls.notify()
        return {"status": "success" if known else "failure"}

    async def reserve(self, request: wire.ReserveRequest) -> wire.Reservation:
        state = self._state
        producer = state.producers.heard_from(request.env_id)
        producer.asked = False
        # Its own list is the truth, which also restores its reservations after a restart.
        producer.reserved = {
            each for each in request.holding if not state.queue.deduplicator.has_id(producer.env_id, each)
        }
        return await state.polls.poll(lambda: self._work_for(producer, request)) or wire.Reservation([], -1)

    async def scored_data(self, body: bytes) -> dict[str, Any]:
        post = read_post(body)
        self._accept([post])
        odd = self._odd_episodes(post.group)
        return {"status": "received"} if odd is None else {"status": "buffered", "buffer_size": odd}

    async def scored_data_list(self, body: bytes) -> dict[str, Any]:
        posts = read_posts(body)
        self._accept(posts)
        odd = [count for post in posts if (count := self._odd_episodes(post.group)) is not None]
        buffered = {"buffered": len(odd), "last_buffer_size": odd[-1]} if odd else {}
        return {"status": "received", "groups_processed": len(posts)} | buffered

    async def evaluation_result(self, result: wire.EvaluationResult) -> None:
        self._state.evaluation.record(result)
        self._state.polls.notify()

    def _accept(self, posts: list[Post]) -> None:
        state, groups = self._state, [post.group for post in posts]
        for group in groups:
            if producer := state.producers.find(group.env_id):
                group.env_name = producer.settings.desired_name or producer.name
        try:
            state.queue.add(posts, state.atropos_pacing.begun_under())
        except Refused as refusal:
            state.note_refusal(refusal)
            raise
        for group in groups:
            state.latest = group
            if producer := state.producers.find(group.env_id):
                state.producers.heard_from(producer.env_id).unanswered_seconds = 0.0
                producer.reserved.discard(group.group_id)
        state.polls.notify()

    def _odd_episodes(self, group: PostedGroup) -> int | None:
        """Atropos reports how far groups of another size than the registered one are from adding up to it."""
        producer = self._state.producers.find(group.env_id)
        if producer is None or group.size == producer.settings.group_size:
            return None
        return self._state.queue.waiting_episodes(producer.env_id) % producer.settings.group_size

    def _work_for(self, producer: Producer, request: wire.ReserveRequest) -> wire.Reservation | None:
        state = self._state
        ledger, run = state.queue.ledger, state.queue.ledger.run
        if run is None:  # Reset in mid-poll.
            return None
        attempt = ledger.version.attempt if ledger.version else None
        work = wire.Reservation([], run.max_token_len, attempt, finished=ledger.finished)
        work.version_number, work.step = ledger.version.number if ledger.version else 0, ledger.published_step
        if work.finished:
            return work
        if not run.only_evaluates and (problem := size_problem(run.batch_size, producer.settings.group_size)):
            state.producers.disconnect(producer.env_id)
            raise state.note_refusal(Refused(422, problem, code="group_size_unfit"))
        if request.seed is not None and request.attempt != attempt:  # It drops its work in hand, and asks again.
            work.data_position = state.producers.claim_position(
                producer, request.seed, request.shares_order, ledger.data_positions
            )
            name, resumed = producer.settings.desired_name, sorted({each.env_name for each in run.data_positions})
            if resumed and name not in resumed:  # A data set goes by the name of its file or folder.
                log.warning("the run has a place in the data of %s, so %s starts afresh", listed(resumed), name)
            return work
        producer.seed = request.seed
        if state.evaluation.is_owed_by(producer):
            work.evaluation_id = state.evaluation.id
            return None if request.evaluating == work.evaluation_id else work
        work.group_ids = [] if run.only_evaluates else state.pacing.reserve(producer, request.limit)
        if request.selects_from is not None:
            work.tie_history = ledger.tie_histories.get(request.selects_from, TieHistory())
        return work if work.group_ids else None


class ForTrainer:
    """The handlers that the trainer calls."""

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
        state.atropos_pacing.version_changed(earlier)
        state.evaluation, state.last_refusal = PendingEvaluation(), None
        log.info("a trainer registered, with %d episodes a step", run.batch_size)
        state.polls.notify()
        await state.sweep()
        return {"uuid": uuid.uuid4().int}

    async def batch(self, request: wire.BatchRequest, write: Write) -> dict[str, Any] | BatchReply | str:
        state = self._state
        state.trainer_heard = True
        if request.start is not None and request.step is None:
            raise Refused(422, "A batch comes in pages only with a step", "send one", code="request_invalid")
        await state.sweep()  # What a crash or a client that hung up has left.
        find = partial(self._step_for, request)
        step = await state.polls.poll(find) if request.wait else find()
        if state.queue.ledger.run is None:
            return {"status": "error", "message": "No trainer has registered; call /register first.", "batch": []}
        if step is None:
            why = why_no_batch(state.queue, state.producers, state.pacing)
            preview = {} if request.preview is None else {"preview": _first_page(state.queue.preview(request.preview))}
            return {"batch": None, "waiting_for": why + self._refusal_note()} | preview
        return await self._whole_batch(step, write) if request.start is None else self._page(step, request.start)

    async def image(self, request: wire.ImageRequest) -> dict[str, str]:
        return {"url": self._state.queue.media.image(request.reference).url}

    async def acknowledge(self, acknowledgement: wire.Acknowledgement) -> None:
        state = self._state
        state.queue.require_attempt(acknowledgement.attempt)
        state.queue.acknowledge(acknowledgement.step)
        await state.sweep()
        state.polls.notify()

    async def publish(self, version: WeightVersion) -> None:
        state = self._state
        earlier = state.queue.ledger.version
        state.queue.publish(version)
        state.atropos_pacing.version_changed(earlier)
        state.polls.notify()
        await state.sweep()

    async def evaluate(self, request: wire.EvaluationRequest) -> wire.EvaluationReply:
        state = self._state
        state.trainer_heard = True
        if request.evaluation_id != state.evaluation.id:
            state.evaluation = PendingEvaluation(request.evaluation_id)
            state.polls.notify()
        if not await state.polls.poll(lambda: not self._evaluation_awaits()):
            return wire.EvaluationReply(None, self._evaluation_awaits())
        done, state.evaluation = state.evaluation, PendingEvaluation()
        return wire.EvaluationReply(list(done.results.values()))

    async def finish(self, claim: Claim) -> None:
        state = self._state
        state.queue.require_attempt(claim.attempt)
        state.queue.finish()
        state.polls.notify()

    async def _whole_batch(self, step: int, write: Write) -> str:
        """Send one JSON object, a group at a time. Returns its last characters."""
        queue = self._state.queue
        with queue.sending(step):
            for index, body in enumerate(queue.handed_out(step)):
                await write((b"," if index else b'{"batch":[') + body)
        await self._state.sweep()
        return "]}"

    def _page(self, step: int, start: int) -> BatchReply:
        groups = _first_page(self._state.queue.handed_out(step, start))
        return BatchReply(groups, next_start=start + len(groups) if sum(map(len, groups)) >= PAGE_BYTES else None)

    def _step_for(self, request: wire.BatchRequest) -> int | None:
        """The step whose batch answers the request. None while there is no batch."""
        state = self._state
        queue = state.queue
        queue.require_attempt(request.attempt)
        if request.step is not None and request.step != queue.ledger.step + 1:
            if queue.holds(request.step):
                return request.step
            raise Refused(
                409,
                f"The next batch is step {queue.ledger.step + 1}'s, and step {request.step}'s is not held.",
                code="step_not_held",
            )
        if step := state.pacing.take(acknowledged=request.step is None):
            state.polls.notify()
        return step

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


def _first_page(bodies: Iterable[bytes]) -> list[msgspec.Raw]:
    groups, size = [], 0
    for body in bodies:
        groups.append(msgspec.Raw(body))
        if (size := size + len(body)) >= PAGE_BYTES:
            break
    return groups
