"""An environment's view of a rollout API: ours, or Atropos's own."""

import asyncio
import logging
import uuid
from contextlib import suppress

from grpo_trainer.errors import Refused, UserError
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.validation import size_problem

log = logging.getLogger(__name__)


class Queue:
    """A registration with our API."""

    def __init__(self, api: AsyncClient, settings: wire.EnvRegistration, admission: wire.EnvAdmission) -> None:
        assert admission.env_id is not None
        self.env_id = admission.env_id
        self._api = api
        self._group_size = settings.group_size
        self._last_step = admission.num_steps or -1

    async def reserve(self, request: wire.ReserveRequest) -> wire.Reservation:
        return await self._api.call("POST", "/reserve", request, wire.Reservation)

    async def post(self, group: wire.Group) -> None:
        await self._api.call("POST", "/scored_data", group)

    async def report(self, result: wire.EvaluationResult) -> None:
        await self._api.call("POST", "/evaluation_result", result)

    async def leave(self) -> None:
        """Give its room back at once, if the API is there to take it."""
        with suppress(TimeoutError, Refused, UserError):
            await asyncio.wait_for(self._api.call("POST", "/disconnect-env", wire.EnvReference(self.env_id)), 1)


class AtroposQueue(Queue):
    async def reserve(self, request: wire.ReserveRequest) -> wire.Reservation:
        """Keep one batch queued. Of several, it would serve the newest first, and hide the rest from its count."""
        await asyncio.sleep(RETRY_SECONDS)
        run: wire.RunInfo = await self._api.call("GET", "/info", reply_type=wire.RunInfo)
        if run.batch_size == -1:
            raise UserError(
                f"{self._api.peer} was reset or restarted, and forgot this environment",
                "start it again",
                code="environment_forgotten",
            )
        if problem := size_problem(run.batch_size, self._group_size):
            raise UserError(problem, code="group_size_unfit")
        status: wire.EnvStatus = await self._api.call(
            "GET", "/status-env", wire.EnvReference(self.env_id), wire.EnvStatus
        )
        count = min(request.limit, run.batch_size // self._group_size - status.queue_size - len(request.holding))
        finished = 0 < self._last_step <= status.current_step
        return wire.Reservation([uuid.uuid4().hex for _ in range(count)], run.max_token_len, finished=finished)


async def join(api: AsyncClient, settings: wire.EnvRegistration) -> Queue:
    ours = (await api.call("GET", "/", reply_type=wire.Greeting)).message == wire.API_NAME
    if not ours:
        log.warning(
            "%s is Atropos's own, so groups lose their weight versions, a retried post may be queued twice, "
            "and there is no evaluation; grpo-api has none of these limits",
            api.peer,
        )
    waiting = Waiting()
    while (admission := await api.call("POST", "/register-env", settings, wire.EnvAdmission)).env_id is None:
        waiting.say(f"a trainer to register with {api.peer}")
        await asyncio.sleep(RETRY_SECONDS)
    log.info("registered as %s", admission.wandb_name)
    return (Queue if ours else AtroposQueue)(api, settings, admission)
