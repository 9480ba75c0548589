"""Keeps the rollout API's queue filled: reserves room, takes the next problem, and posts its scored group."""

import asyncio
import logging
import random
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import Protocol

from aiohttp import ClientSession

from grpo_trainer.base.threads import in_background
from grpo_trainer.config.roles import EnvConfig
from grpo_trainer.config.tasks import GroupOptions
from grpo_trainer.data.order import problem_at
from grpo_trainer.envs.evaluation import shaping_flags
from grpo_trainer.envs.prompts import PromptTooLong
from grpo_trainer.envs.runner import LENGTH_REMEDY, MAX_GROUPS_IN_FLIGHT, EpisodeRunner
from grpo_trainer.envs.selection import Selection
from grpo_trainer.envs.task import Task
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.net.async_client import AsyncClient
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.atropos import to_posted
from grpo_trainer.wire.episodes import Group
from grpo_trainer.wire.posted_checks import size_problem
from grpo_trainer.wire.problems import DataIndices, DataPosition, Drawn, DrawRequest, Problem, Start
from grpo_trainer.wire.weights import WEIGHTS_PATH, ServerInfo, WeightVersion

log = logging.getLogger(__name__)
TOO_LONG_IN_A_ROW = 1000
CALLS_AT_ONCE = 8
"""To the rollout API or to grpo-data, beside the heartbeat. Each holds a connection."""


class Order(Protocol):
    """The order in which an environment takes its problems."""

    seed: int

    async def start_at(self, attempt: str, position: DataPosition | None) -> None:
        """For a new trainer."""

    async def draw(self) -> tuple[int, Problem]:
        """The next problem, and its index."""


class OwnOrder:
    """Shuffled anew for each epoch, and fixed by a seed."""

    def __init__(self, problems: Sequence[Problem], seed: int | None, is_generated: bool = False) -> None:
        self._problems = problems
        self._generating = asyncio.Lock() if is_generated else None
        self.seed = random.getrandbits(48) if seed is None else seed
        self._remaining = DataPosition("", self.seed).remaining()

    async def start_at(self, attempt: str, position: DataPosition | None) -> None:
        position = position or DataPosition("", self.seed)
        self.seed, self._remaining = position.seed, position.remaining()

    async def draw(self) -> tuple[int, Problem]:
        index = next(self._remaining)
        take = partial(problem_at, self._problems, self.seed, index)
        if self._generating is None:
            return index, take()
        async with self._generating:  # Off the loop, so that heartbeats go on; in turn, as generators keep state.
            return index, await asyncio.wrap_future(in_background(take))


class SharedOrder:
    """The order of a grpo-data service, which several environments may share."""

    def __init__(self, service: AsyncClient, seed: int) -> None:
        self._service = service
        self._slots = asyncio.Semaphore(CALLS_AT_ONCE)
        self._attempt: str | None = None
        self.seed = seed

    async def start_at(self, attempt: str, position: DataPosition | None) -> None:
        self.seed = await self._service.call("POST", "/start", Start(attempt, position), int)
        self._attempt = attempt

    async def draw(self) -> tuple[int, Problem]:
        async with self._slots:
            request = DrawRequest(uuid.uuid4().hex, self._attempt, whole=True)
            drawn = await self._service.call("POST", "/draw", request, Drawn)
        self.seed = drawn.seed
        return drawn.index, drawn.problem


class GroupProducer:
    """Finds the next group worth posting: it passes over prompts that are too long, and by choice those that tie."""

    def __init__(self, options: GroupOptions, task: Task, runner: EpisodeRunner, session: ClientSession) -> None:
        self.order: Order = OwnOrder(task.train, options.sampling.seed, task.is_generated)
        if task.service and options.dataset.data_url:
            self.order = SharedOrder(AsyncClient(session, "grpo-data", options.dataset.data_url), task.service.seed)
        self.selection = Selection(task) if options.selects_prompts else None
        self.last_problem: Problem | None = None
        self._options = options
        self._runner = runner
        self._too_long = self._given_up = 0

    async def next_group(self, max_token_len: int = -1) -> Group:
        used, tries = (
            DataIndices(self.order.seed, []),
            1 + self._options.dynamic_sampling * self._options.max_resamples,
        )
        tied_at = []
        for _ in range(tries):
            group = await self._group_that_fits(used, max_token_len)
            if self.selection:
                self.selection.note(used, group)
            if not group.tied:
                break
            tied_at.append(group.rewards[0])
        if len(tied_at) == tries > 1:
            self._explain(tied_at)
        group.data_indices = used
        return group

    async def _group_that_fits(self, used: DataIndices, max_token_len: int) -> Group:
        for _ in range(TOO_LONG_IN_A_ROW):
            index, problem = await self._draw(used)
            self.last_problem, seed = problem, Random(f"{self.order.seed} sample {index}").getrandbits(48)
            try:
                return await self._runner.scored_group(problem, self._options.group_size, seed, max_token_len)
            except PromptTooLong as error:
                used.too_long += 1
                self._too_long += 1
                last = str(error)
                if self._too_long.bit_count() == 1:  # Ever more seldom.
                    log.warning("passed over %d prompt(s) that are too long; the last has %s", self._too_long, last)
        raise UserError(
            f"{TOO_LONG_IN_A_ROW} prompts in a row are too long (the last has {last})",
            LENGTH_REMEDY,
            code="prompt_too_long",
        )

    async def _draw(self, used: DataIndices) -> tuple[int, Problem]:
        while True:
            index, problem = await self.order.draw()
            used.indices.append(index)
            if not (self.selection and self.selection.passes_over(used)):
                return index, problem

    def _explain(self, rewards: list[float]) -> None:
        self._given_up += 1
        if self._given_up.bit_count() == 1:
            if len(set(rewards)) > 1:
                why = "each problem is always or never solved; raise --temperature or --group-size"
            else:
                why = f"every answer earned {rewards[0]:g}; the task is too easy or too hard, or the grader is broken"
            log.warning(
                "dynamic sampling has given up %d time(s), after %d tied groups in a row: %s (try --dry-run)",
                *(self._given_up, len(rewards), why),
            )


class Queue:
    """An environment's registration with our rollout API."""

    def __init__(self, api: AsyncClient, settings: wire.EnvRegistration, admission: wire.EnvAdmission) -> None:
        assert admission.env_id is not None
        self.env_id = admission.env_id
        self._api = api
        self._group_size = settings.group_size
        self._slots = asyncio.Semaphore(CALLS_AT_ONCE)
        self.last_step = admission.num_steps or -1

    async def reserve(self, request: wire.ReserveRequest) -> wire.Reservation:
        return await self._api.call("POST", "/reserve", request, wire.Reservation)

    async def post(self, group: Group, group_id: str) -> None:
        async with self._slots:  # As lists, a group takes many times its size, so it is converted only now.
            posted = to_posted(group)
            posted.env_id, posted.group_id = self.env_id, group_id
            await self._api.call("POST", "/scored_data", posted)

    async def report(self, result: wire.EvaluationResult) -> None:
        await self._api.call("POST", "/evaluation_result", result)

    async def leave(self) -> None:
        """Give its room back at once, if the API is there to take it."""
        with suppress(TimeoutError, Refused, UserError):
            await asyncio.wait_for(self._api.call("POST", "/disconnect-env", wire.EnvReference(self.env_id)), 1)


class AtroposQueue(Queue):
    """A registration with Atropos's own API, which has no reservations."""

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
        finished = 0 < self.last_step <= status.current_step
        group_ids = [uuid.uuid4().hex for _ in range(count)]
        return wire.Reservation(group_ids, run.max_token_len, finished=finished, step=status.current_step)


async def join(api: AsyncClient, settings: wire.EnvRegistration) -> Queue:
    """Wait for a trainer, and register with the rollout API."""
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


class QueueFiller:
    """Samples as many groups as the rollout API has room for, and evaluates when the trainer asks."""

    def __init__(
        self, config: EnvConfig, task: Task, runner: EpisodeRunner, producer: GroupProducer, server: AsyncClient
    ) -> None:
        self._config = config
        self._task = task
        self._runner = runner
        self._server = server
        self._producer = producer
        self._waiting = Waiting()
        self._attempt: str | None = None
        self._producing: dict[str, asyncio.Task[None]] = {}
        self._evaluating: str | None = None
        self._evaluation: asyncio.Task[None] | None = None
        self._last_result: wire.EvaluationResult | None = None

    async def run(self, api: AsyncClient) -> None:
        config, name, evaluates = self._config, self._task.name, self._task.has_rewards and bool(self._task.held_out)
        settings = wire.EnvRegistration(
            config.group_size, config.sampling.max_new_tokens, name, config.weight, None, evaluates
        )
        settings.instance = config.instance
        queue = await join(api, settings)
        try:
            if (selection := self._producer.selection) and not config.dynamic_sampling:
                run: wire.RunInfo = await api.call("GET", "/info", reply_type=wire.RunInfo)
                selection.warn_if_idle(queue.last_step * run.batch_size // config.group_size)
            await self._work(queue)
        finally:
            await queue.leave()

    async def _work(self, queue: Queue) -> None:
        selection = self._producer.selection
        async with asyncio.TaskGroup() as tasks:
            while True:
                limit, seed = MAX_GROUPS_IN_FLIGHT - len(self._producing), self._producer.order.seed
                state = list(self._producing), limit, self._evaluating, self._attempt, seed, bool(self._task.service)
                work = await queue.reserve(
                    wire.ReserveRequest(queue.env_id, *state, selection.data if selection else None)
                )
                if work.finished:
                    break
                if work.group_ids and selection:
                    selection.follow(work.tie_history)
                if work.group_ids or work.evaluation_id:
                    self._runner.step, self._runner.max_steps = work.step, queue.last_step
                if work.attempt not in (None, self._attempt):  # Its predecessor's groups would be dropped.
                    self._abandon_work()
                    self._attempt = work.attempt
                    await self._producer.order.start_at(work.attempt or "", work.data_position)
                if work.attempt is not None:
                    self._runner.sampler.oldest_version = WeightVersion(work.attempt, work.version_number)
                if work.attempt is not None and not await self._server_holds(work.attempt):
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                if work.evaluation_id:
                    self._evaluating = work.evaluation_id
                    self._evaluation = tasks.create_task(self._evaluate(queue, work.evaluation_id, work.max_token_len))
                for group_id in work.group_ids:
                    self._producing[group_id] = tasks.create_task(self._produce(queue, group_id, work.max_token_len))
            self._abandon_work()

    async def _server_holds(self, attempt: str) -> bool:
        """Whether it has this trainer's weights. Another server's answers would never improve."""
        version = (await self._server.call("GET", WEIGHTS_PATH, reply_type=ServerInfo)).weight_version
        if version is not None and version.attempt == attempt:
            return True
        self._waiting.say(f"the trainer to attach to {self._server.peer}; both must name the same servers")
        return False

    def _abandon_work(self) -> None:
        if self._evaluation:
            self._evaluation.cancel()
        self._evaluating = None
        while self._producing:
            self._producing.popitem()[1].cancel()

    async def _produce(self, queue: Queue, group_id: str, max_token_len: int) -> None:
        await queue.post(await self._producer.next_group(max_token_len), group_id)
        del self._producing[group_id]

    async def _evaluate(self, queue: Queue, evaluation_id: str, max_token_len: int) -> None:
        if self._last_result is None or self._last_result.evaluation_id != evaluation_id:  # Else the API restarted.
            found = await self._runner.evaluate(max_token_len=max_token_len)
            correct, total = sum(found.correct_counts), len(found.correct_counts)
            figures = correct, total, self._task.name, found.part_means, found.grader_errors, found.failed
            self._last_result = wire.EvaluationResult(
                queue.env_id, evaluation_id, *figures, found.problems, shaping_flags(self._config)
            )
        await queue.report(self._last_result)
        if self._evaluating == evaluation_id:
            self._evaluating = None
