"""The routes by which the weights reach a server: a broadcast, a delta, an adapter, and colocation's sleep."""

import asyncio
from collections.abc import Awaitable, Callable

from grpo_trainer.bridge.common.checksums import mismatches
from grpo_trainer.bridge.server.engine import UpdatableEngine
from grpo_trainer.bridge.server.protocol import WeightProtocol
from grpo_trainer.bridge.server.receiver import require_fit
from grpo_trainer.bridge.server.worker import Worker
from grpo_trainer.errors import Refused, Unsupported, UserError, listed
from grpo_trainer.net.routes import Route
from grpo_trainer.wire import transfers
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.transfers import FilePart, OpenGroup, Sleep, StageAdapter, Update, Wake
from grpo_trainer.wire.weights import WEIGHTS_PATH, Scoring


class WeightUpdates(WeightProtocol):
    """The update protocol, with every way to write the weights."""

    def __init__(self, engine: UpdatableEngine, score_probe: Callable[[Scoring], Awaitable[GenerateReply]]) -> None:
        super().__init__(engine, score_probe)
        self._announced: list[str] = []
        self._worker_count = 0

    def routes(self) -> list[Route]:
        return [
            *super().routes(),
            Route("POST", f"{WEIGHTS_PATH}/part", self.part, FilePart),
            Route("POST", f"{WEIGHTS_PATH}/delta", self.delta, Update),
            Route("POST", f"{WEIGHTS_PATH}/adapter", self.adapter, StageAdapter),
            Route("POST", transfers.OPEN_GROUP_PATH, self.open_group, OpenGroup),
            Route("POST", transfers.UPDATE_PATH, self.update, Update),
            Route("POST", transfers.SLEEP_PATH, self.sleep, Sleep),
            Route("POST", transfers.WAKE_PATH, self.wake, Wake),
            Route("GET", "/is_sleeping", self.is_sleeping),
        ]

    async def open_group(self, group: OpenGroup) -> None:
        """Have the workers join the trainer's group for broadcasts."""
        async with self._switching:
            self._state.heard_from(group.attempt)
            require_fit(group, await self._engine.workers.call(Worker.describe))
            await self._engine.workers.call(Worker.check_tensors, group)
            await self._engine.workers.run_job(Worker.join, group)
            self._announced, self._worker_count = group.names, group.world_size - 1
            self._state.owner_shares = False

    async def update(self, update: Update) -> None:
        """Pause, receive a broadcast, and compare its checksums with the trainer's."""
        async with self._switching:
            await self._begin_copy(update)
            if wrong := mismatches(update.checksums, await self._engine.workers.run_job(Worker.receive)):
                raise UserError(
                    f"After the update, the checksum of {listed(wrong)} is not the trainer's",
                    "run grpo-doctor on this model, and report what it prints",
                    code="checksum_differs",
                )
            self._state.whole = True

    async def delta(self, update: Update) -> list[str]:
        """Apply the file that was sent. Returns why a full update must follow, if one must."""
        async with self._switching:
            await self._begin_copy(update)
            path, workers = self._engine.adapters.incoming, self._engine.workers
            try:
                held = await workers.call(Worker.apply_delta, str(path), self._worker_count)
            except UserError as error:
                return [error.cause]
            finally:
                path.unlink(missing_ok=True)
            wrong = mismatches(update.checksums, held)
            self._state.whole = not wrong
            return [f"the checksum of {listed(wrong)} is not the trainer's"] if wrong else []

    async def part(self, part: FilePart) -> None:
        """Receive one piece of an uploaded file: an adapter, or a sparse delta."""
        self._state.heard_from(part.attempt)
        await asyncio.to_thread(self._engine.adapters.receive, part)

    async def adapter(self, request: StageAdapter) -> None:
        """Load the uploaded adapter beside the current one, and prove it. The next publish switches to it."""
        async with self._switching:
            self._state.heard_from(request.attempt)
            if self._engine.info.max_lora_rank == 0:
                raise UserError("The server takes no adapters", "start it with --enable-lora", code="adapters_disabled")
            for kind in self._engine.info.unadaptable:
                if any(f".{kind}." in name for name in request.checksums):
                    raise Unsupported(
                        f"This version of {self._engine.info.engine} would compute without an adapter on {kind}",
                        "leave it out of --lora-target-modules",
                        code="adapter_target_ignored",
                    )
            await self._engine.adapters.stage(request)

    async def sleep(self, request: Sleep) -> None:
        """For colocation: pause, and give the GPU's memory to the trainer."""
        async with self._switching:
            state = self._state
            if state.owned and state.owner_shares:
                raise Refused(
                    409,
                    "The server cannot sleep while a trainer shares its weights",
                    "stop that trainer",
                    code="sleep_while_shared",
                )
            self._require_owner(request.attempt)
            self._engine.require_sleep()
            if request.level == 2:  # It discards the weights.
                await self._engine.workers.call(Worker.require_replaceable)
            if request.attempt or request.level == 2:
                await self._pause(request.attempt or state.writer)
            state.fall_asleep(keeps_weights=request.level == 1)
            await self._engine.workers.call(Worker.forget_export)
            await self._engine.sleep(request.level)

    async def wake(self, request: Wake) -> None:
        """Waking the cache resumes generation, so for weights that a trainer has yet to write, it waits for them."""
        async with self._switching:
            state = self._state
            self._require_owner(request.attempt)
            await self._wake_weights()
            if state.asleep and request.tags != "weights" and state.whole and state.writer is None:
                await self._engine.resume(state.version)
                state.asleep = None

    async def is_sleeping(self) -> dict[str, bool]:
        """Answer as vLLM's route of this name does."""
        return {"is_sleeping": self._state.asleep is not None}

    async def _begin_copy(self, update: Update) -> None:
        self._state.heard_from(update.attempt)
        if self._state.writer != update.attempt:
            raise Refused(
                409, "Weights are taken only inside a pause", f"call {WEIGHTS_PATH}/pause first", code="wrong_state"
            )
        if unsummed := [name for name in self._announced or ["any tensor"] if name not in update.checksums]:
            raise UserError(
                f"The update has no checksum of {listed(unsummed)}",
                "send one for every tensor",
                code="checksum_missing",
            )
        self._state.whole = False
        await self._wake_weights()

    def _require_owner(self, attempt: str | None) -> None:
        if attempt is not None:
            self._state.heard_from(attempt)
        elif self._state.owned:
            raise Refused(
                409, "A trainer is attached, and only it may put the server to sleep or wake it.", code="server_taken"
            )
