"""The routes that environments call."""

import logging
from typing import Any

from grpo_trainer.api.posts import Post, read_post, read_posts
from grpo_trainer.api.producers import Producer
from grpo_trainer.api.state import State
from grpo_trainer.errors import Refused
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.validation import size_problem

log = logging.getLogger(__name__)


class ForEnvironments:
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
        state.changes.notify()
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
        return self._state.stock.status(self._state.producers.heard_from(reference.env_id))

    async def disconnect_env(self, reference: wire.EnvReference) -> dict[str, Any]:
        known = self._state.producers.disconnect(reference.env_id)
        self._state.changes.notify()
        return {"status": "success" if known else "failure"}

    async def reserve(self, request: wire.ReserveRequest) -> wire.Reservation:
        state = self._state
        producer = state.producers.heard_from(request.env_id)
        producer.asked = False
        # Its own list is the truth, which also restores its reservations after a restart.
        producer.reserved = {each for each in request.holding if not state.queue.receipts.has_id(producer.env_id, each)}
        return await state.changes.poll(lambda: self._work_for(producer, request)) or wire.Reservation([], -1)

    async def scored_data(self, body: bytes) -> dict[str, Any]:
        post = read_post(body)
        self._accept([post])
        odd = self._odd_sequences(post.group)
        return {"status": "received"} if odd is None else {"status": "buffered", "buffer_size": odd}

    async def scored_data_list(self, body: bytes) -> dict[str, Any]:
        posts = read_posts(body)
        self._accept(posts)
        odd = [count for post in posts if (count := self._odd_sequences(post.group)) is not None]
        buffered = {"buffered": len(odd), "last_buffer_size": odd[-1]} if odd else {}
        return {"status": "received", "groups_processed": len(posts)} | buffered

    async def evaluation_result(self, result: wire.EvaluationResult) -> None:
        self._state.evaluation.record(result)
        self._state.changes.notify()

    def _accept(self, posts: list[Post]) -> None:
        state, groups = self._state, [post.group for post in posts]
        for group in groups:
            if producer := state.producers.find(group.env_id):
                group.env_name = producer.settings.desired_name or producer.name
        try:
            state.queue.add(posts, state.stock.begun_under())
        except Refused as refusal:
            state.note_refusal(refusal)
            raise
        for group in groups:
            state.latest = group
            if producer := state.producers.find(group.env_id):
                state.producers.heard_from(producer.env_id).unanswered_seconds = 0.0
                producer.reserved.discard(group.group_id)
        state.changes.notify()

    def _odd_sequences(self, group: wire.Group) -> int | None:
        """Atropos reports how far groups of another size than the registered one are from adding up to it."""
        producer = self._state.producers.find(group.env_id)
        if producer is None or len(group.tokens) == producer.settings.group_size:
            return None
        return self._state.queue.waiting_sequences(producer.env_id) % producer.settings.group_size

    def _work_for(self, producer: Producer, request: wire.ReserveRequest) -> wire.Reservation | None:
        state = self._state
        ledger, run = state.queue.ledger, state.queue.ledger.run
        if run is None:  # Reset in mid-poll.
            return None
        attempt = ledger.version.attempt if ledger.version else None
        work = wire.Reservation([], run.max_token_len, attempt, finished=ledger.finished)
        work.version_number = ledger.version.number if ledger.version else 0
        if work.finished:
            return work
        if problem := size_problem(run.batch_size, producer.settings.group_size):
            state.producers.disconnect(producer.env_id)
            raise state.note_refusal(Refused(422, problem, code="group_size_unfit"))
        if request.seed is not None and request.attempt != attempt:  # It drops its work in hand, and asks again.
            work.data_position = state.producers.claim_position(
                producer, request.seed, request.shares_order, ledger.data_positions
            )
            return work
        producer.seed = request.seed
        if state.evaluation.is_owed_by(producer):
            work.evaluation_id = state.evaluation.id
            return None if request.evaluating == work.evaluation_id else work
        work.group_ids = state.pacing.reserve(producer, request.limit)
        return work if work.group_ids else None
