"""The server's half of the update protocol: one trainer at a time, and no half-written weights are ever served."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from grpo_trainer.bridge.checksums import mismatches
from grpo_trainer.errors import Refused, Unsupported, UserError, listed
from grpo_trainer.net.routes import Route
from grpo_trainer.serving.engine import Engine, Prioritising
from grpo_trainer.serving.generate import generate
from grpo_trainer.serving.state import WeightState
from grpo_trainer.wire import transfers
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.transfers import Checksums, FilePart, OpenGroup, Sleep, StageAdapter, Update, Wake
from grpo_trainer.wire.weights import (
    HEARTBEAT_SECONDS,
    WEIGHTS_PATH,
    Attach,
    Attached,
    Claim,
    Manifest,
    Scoring,
    Sentinels,
    ServerInfo,
    WeightVersion,
    WorkerInfo,
)

log = logging.getLogger(__name__)

PROBE_TOKENS = 4
"""How many tokens the probe samples, since decoding runs other kernels and graphs than scoring a prompt does."""
Result = TypeVar("Result")


class Torn(Refused):
    """The answer to a request for tokens while the weights are not fit to serve."""

    def __init__(self) -> None:
        cause = "The weights may be torn, or were discarded, and no trainer has proved new ones"
        super().__init__(503, cause, "start a trainer to mend them", code="weights_torn")


class WeightUpdates:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._state = WeightState()
        self._switching = asyncio.Lock()
        self._announced: list[str] = []
        self._worker_count = 0
        self._own_paths = {route.path for route in self.routes()}

    def routes(self) -> list[Route]:
        claims = (self.open, self.heartbeat, self.export, self.pause, self.sentinels, self.detach)
        return [
            Route("GET", WEIGHTS_PATH, self.info),
            *(Route("POST", f"{WEIGHTS_PATH}/{handler.__name__}", handler, Claim) for handler in claims),
            Route("POST", f"{WEIGHTS_PATH}/attach", self.attach, Attach),
            Route("POST", f"{WEIGHTS_PATH}/score", self.score, Scoring, cancellable=True),
            Route("POST", f"{WEIGHTS_PATH}/verify", self.verify, Update),
            Route("POST", f"{WEIGHTS_PATH}/part", self.part, FilePart),
            Route("POST", f"{WEIGHTS_PATH}/delta", self.delta, Update),
            Route("POST", f"{WEIGHTS_PATH}/adapter", self.adapter, StageAdapter),
            Route("POST", f"{WEIGHTS_PATH}/publish", self.publish, WeightVersion),
            Route("POST", transfers.OPEN_GROUP_PATH, self.open_group, OpenGroup),
            Route("POST", transfers.UPDATE_PATH, self.update, Update),
            Route("POST", transfers.SLEEP_PATH, self.sleep, Sleep),
            Route("POST", transfers.WAKE_PATH, self.wake, Wake),
            Route("GET", "/is_sleeping", self.is_sleeping),
        ]

    async def start(self) -> None:
        """Start each worker's weight-updater thread, so that the log shows the bridge before any trainer comes."""
        workers = len(await self._engine.workers.run_job("leave"))
        log.info("the weight bridge is ready, with a weight updater in %d worker(s), and waits for a trainer", workers)

    async def unless_torn(self, path: str, work: Callable[[], Awaitable[Result]]) -> Result:
        """Torn weights close every route but those that mend them, also to the requests that a pause has frozen."""
        if path in self._own_paths:
            return await work()
        if self._state.closed or self._state.name == "torn":
            raise Torn
        task = asyncio.ensure_future(work())
        try:
            while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
                if self._state.closed or self._state.name == "torn":
                    raise Torn
            return task.result()
        finally:
            task.cancel()

    async def info(self) -> ServerInfo:
        return ServerInfo(self._engine.info, self._state.name, self._state.version, self._state.owned)

    async def attach(self, claim: Attach) -> Attached:
        if os.environ.get("VLLM_ENABLE_SHARED_WEIGHTS") == "0":
            raise UserError(
                "The server was started with VLLM_ENABLE_SHARED_WEIGHTS=0",
                "start it again without that",
                code="sharing_disabled",
            )
        self._state.claim(claim.attempt)
        self._state.closed = claim.closed
        await self._engine.workers.run_job("leave")  # The last trainer's update may still be writing.
        async with self._switching:
            self._engine.adapters.unstage()
            await self._wake_weights()
            self._state.heard_from(claim.attempt)
            log.info("trainer %s attached", claim.attempt)
            return Attached(self._state.pristine, await self._engine.workers.ask("describe", reply_type=WorkerInfo))

    async def open(self, claim: Claim) -> None:
        self._state.heard_from(claim.attempt)
        self._state.closed = False

    async def score(self, request: Scoring) -> GenerateReply:
        """The probe, which a closed server answers too."""
        if self._state.name != "serving":
            raise Refused(409, f"The server is {self._state.name}", "publish a version first", code="wrong_state")
        # Decoding needs a place in the batch, for which the probe must not queue.
        length = PROBE_TOKENS if isinstance(self._engine, Prioritising) else 1
        sampling = {"prompt_logprobs": 0, "max_tokens": length, "ignore_eos": True, "seed": request.seed}
        return await generate(self._engine, {"prompt": request.prompt, **sampling}, urgent=True)

    async def heartbeat(self, claim: Claim) -> None:
        self._state.heard_from(claim.attempt)

    async def detach(self, claim: Claim) -> None:
        self._state.heard_from(claim.attempt)
        self._state.owner = None
        log.info("trainer %s detached", claim.attempt)
        await self._engine.workers.ask("leave")

    async def pause(self, claim: Claim) -> None:
        async with self._switching:
            self._state.heard_from(claim.attempt)
            await self._pause(claim.attempt)
            self._state.whole |= self._state.owner_shares  # It writes, and proves, out of the server's sight.

    async def publish(self, version: WeightVersion) -> None:
        async with self._switching:
            state = self._state
            state.heard_from(version.attempt)
            if state.writer != version.attempt and state.version and not self._engine.adapters.staged:
                raise Refused(
                    409,
                    "There is nothing to publish",
                    f"call {WEIGHTS_PATH}/pause first, or load an adapter",
                    code="nothing_to_publish",
                )
            if not state.whole:
                raise Refused(
                    409,
                    "The weights are not whole",
                    f"send them all through {transfers.UPDATE_PATH} first",
                    code="weights_not_whole",
                )
            await self._wake_weights()
            self._engine.adapters.promote(version)
            await self._engine.resume(version)
            state.version, state.writer, state.asleep = version, None, None

    async def export(self, claim: Claim) -> list[Manifest]:
        self._state.heard_from(claim.attempt)
        manifests = await self._engine.workers.ask("export", reply_type=Manifest)
        self._state.owner_shares = True
        return manifests

    async def sentinels(self, claim: Claim) -> list[Sentinels]:
        self._state.heard_from(claim.attempt)
        return await self._engine.workers.ask("sentinels", reply_type=Sentinels)

    async def verify(self, update: Update) -> None:
        """Compare what the server loaded from its files. Tensors that the engine renames are left to the probe."""
        self._state.heard_from(update.attempt)
        held = await self._engine.workers.ask("checksums", reply_type=Checksums)
        if wrong := mismatches({name: each for name, each in update.checksums.items() if name in held[0]}, held):
            raise UserError(
                f"The server's {listed(wrong)} differs from the trainer's",
                "start it again on the same files",
                code="weights_differ",
            )
        self._state.whole |= self._state.pristine

    async def open_group(self, group: OpenGroup) -> None:
        async with self._switching:
            self._state.heard_from(group.attempt)
            _require_fit(group, await self._engine.workers.ask("describe", reply_type=WorkerInfo))
            await self._engine.workers.ask("check_tensors", group)
            await self._engine.workers.run_job("join", group)
            self._announced, self._worker_count = group.names, group.world_size - 1
            self._state.owner_shares = False

    async def update(self, update: Update) -> None:
        async with self._switching:
            await self._begin_copy(update)
            if wrong := mismatches(update.checksums, await self._engine.workers.run_job("receive")):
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
                held = await workers.ask("apply_delta", str(path), self._worker_count, reply_type=Checksums)
            except UserError as error:
                return [error.cause]
            finally:
                path.unlink(missing_ok=True)
            wrong = mismatches(update.checksums, held)
            self._state.whole = not wrong
            return [f"the checksum of {listed(wrong)} is not the trainer's"] if wrong else []

    async def part(self, part: FilePart) -> None:
        self._state.heard_from(part.attempt)
        await asyncio.to_thread(self._engine.adapters.receive, part)

    async def adapter(self, request: StageAdapter) -> None:
        async with self._switching:
            self._state.heard_from(request.attempt)
            if self._engine.info.max_lora_rank == 0:
                raise UserError("The server takes no adapters", "start it with --enable-lora", code="adapters_disabled")
            for kind in self._engine.info.unadaptable:
                if any(f".{kind}." in name for name in request.checksums):
                    raise Unsupported(
                        f"This version of {self._engine.info.engine} would decode without an adapter on {kind}",
                        "leave it out of --lora-target-modules, or install a newer version",
                        code="adapter_target_ignored",
                    )
            await self._engine.adapters.stage(request)

    async def sleep(self, request: Sleep) -> None:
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
                await self._engine.workers.ask("require_replaceable")
            if request.attempt or request.level == 2:
                await self._pause(request.attempt or state.writer)
            state.asleep, state.whole = "weights and cache", state.whole and request.level == 1
            await self._engine.workers.ask("forget_export")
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

    async def _pause(self, writer: str | None) -> None:
        self._state.writer, self._state.pristine = writer, False
        self._engine.adapters.retire()  # It was trained for the base that is about to change.
        await self._engine.pause()

    async def _wake_weights(self) -> None:
        if self._state.asleep == "weights and cache":
            await self._engine.wake_weights()
            self._state.asleep = "cache"


def _require_fit(group: OpenGroup, workers: list[WorkerInfo]) -> None:
    """In a collective, any of these would be a hang or a riddle."""
    on_gpu = workers[0].device != "cpu"
    if (group.rank_offset, group.world_size) != (1, 1 + len(workers)):
        raise UserError(
            f"The server has {len(workers)} worker(s)",
            f"send rank_offset 1 and world_size {1 + len(workers)}",
            code="request_invalid",
        )
    if len(group.exported_buckets) != (len(workers) if group.backend == "ipc" else 0):
        raise UserError(
            "The backend 'ipc' needs one of exported_buckets for each worker, and no other takes any.",
            code="request_invalid",
        )
    if group.backend == ("gloo" if on_gpu else "nccl"):
        ours, theirs = ("a GPU", "a CPU") if on_gpu else ("a CPU", "a GPU")
        raise UserError(
            f"The server is on {ours} and the trainer on {theirs}",
            "check CUDA_VISIBLE_DEVICES for both",
            code="devices_differ",
        )
    if group.backend == "nccl" and group.nccl_version not in (None, workers[0].nccl_version):
        raise UserError(
            f"The trainer has NCCL {group.nccl_version} and the server {workers[0].nccl_version}",
            "install the same torch for both",
            code="nccl_differs",
        )
    if group.backend == "nccl" and group.nccl_cumem not in (None, workers[0].nccl_cumem):
        side = "server" if group.nccl_cumem else "trainer"
        raise UserError(
            f"Only the {side} has NCCL_CUMEM_ENABLE=0, so NCCL could not connect",
            "set it alike for both",
            code="nccl_differs",
        )
