"""The server's half of the update protocol: one trainer at a time, and no half-written weights are ever served."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from grpo_trainer.bridge.common.checksums import mismatches
from grpo_trainer.bridge.server.engine import UpdatableEngine
from grpo_trainer.bridge.server.worker import Worker
from grpo_trainer.errors import Refused, Unsupported, UserError, listed
from grpo_trainer.net.routes import Route
from grpo_trainer.wire import transfers
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.transfers import Update
from grpo_trainer.wire.weights import (
    HEARTBEAT_SECONDS,
    TRAINER_SILENCE_SECONDS,
    WEIGHTS_PATH,
    Abilities,
    Attach,
    Attached,
    Claim,
    Manifest,
    Scoring,
    Sentinels,
    ServerInfo,
    WeightVersion,
)

log = logging.getLogger(__name__)
Result = TypeVar("Result")


@dataclass
class WeightState:
    """Who may write the weights, and whether they are fit to serve.

    | `name`  | When                                                                              |
    | serving | The weights are whole, and nobody is writing them                                 |
    | paused  | From the attached trainer's `begin_pause` until its `publish`                     |
    | asleep  | From `fall_asleep` until the cache is awake again                                 |
    | torn    | The writer has gone inside its pause, or the weights are unproved and unattended |
    """

    version: WeightVersion | None = None
    owner: str | None = None
    """The attempt that is attached."""
    owner_shares: bool = False
    writer: str | None = None
    """The attempt that paused the engine, until it publishes."""
    closed: bool = False
    """True while only the trainer may call."""
    pristine: bool = True
    """True until the first pause: the weights are still those of the model's files."""
    whole: bool = True
    """False from when the weights are discarded, or a copy begins, until they have been proved."""
    asleep: Literal["weights and cache", "cache"] | None = None
    _heard: float = 0.0

    @property
    def name(self) -> Literal["serving", "paused", "asleep", "torn"]:
        """The state, as GET /v1/weights reports it."""
        tended = self.writer is not None and self.writer == self.owner and self.owned
        if not tended and (self.writer is not None or not self.whole):
            return "torn"
        return "asleep" if self.asleep else "paused" if tended else "serving"

    @property
    def owned(self) -> bool:
        """True if a trainer is attached, and has been heard from lately."""
        return self.owner is not None and time.monotonic() - self._heard < TRAINER_SILENCE_SECONDS

    def claim(self, attempt: str) -> None:
        """Let a trainer attach, unless a live one is attached."""
        if self.owner != attempt and self.owned:
            raise Refused(
                409,
                "Another trainer is attached to the server",
                "stop it, or start a server for this one",
                code="server_taken",
            )
        self.whole = self.name != "torn" and self.whole
        self.owner, self.owner_shares, self._heard = attempt, False, time.monotonic()

    def heard_from(self, attempt: str | None) -> None:
        """Note a sign of life from the attached trainer, and refuse any other."""
        if attempt != self.owner:
            raise Refused(
                409,
                "The server was restarted, or another trainer has taken it over",
                "start this one again",
                code="attachment_lost",
            )
        self._heard = time.monotonic()

    def begin_pause(self, writer: str | None) -> None:
        """From now until the publish, the weights may be half written."""
        self.writer, self.pristine = writer, False

    def fall_asleep(self, keeps_weights: bool) -> None:
        """The engine has given up its memory."""
        self.asleep, self.whole = "weights and cache", self.whole and keeps_weights

    def publish(self, version: WeightVersion) -> None:
        """The weights are this version, and fit to serve."""
        self.version, self.writer, self.asleep = version, None, None


class Torn(Refused):
    """The answer to a request for tokens while the weights are not fit to serve."""

    def __init__(self) -> None:
        cause = "The weights may be torn, or were discarded, and no trainer has proved new ones"
        super().__init__(503, cause, "start a trainer to mend them", code="weights_torn")


class WeightProtocol:
    """The routes through which a trainer attaches, pauses, proves and publishes. Writing is in updates.py."""

    def __init__(self, engine: UpdatableEngine, score_probe: Callable[[Scoring], Awaitable[GenerateReply]]) -> None:
        self._engine = engine
        self._score_probe = score_probe
        self._state = WeightState()
        self._switching = asyncio.Lock()
        self._own_paths = {route.path for route in self.routes()}

    def routes(self) -> list[Route]:
        """The routes, for any engine's app to mount."""
        claims = (self.open, self.heartbeat, self.abilities, self.export, self.pause, self.sentinels, self.detach)
        return [
            Route("GET", WEIGHTS_PATH, self.info),
            *(Route("POST", f"{WEIGHTS_PATH}/{handler.__name__}", handler, Claim) for handler in claims),
            Route("POST", f"{WEIGHTS_PATH}/attach", self.attach, Attach),
            Route("POST", f"{WEIGHTS_PATH}/score", self.score, Scoring, cancellable=True),
            Route("POST", f"{WEIGHTS_PATH}/verify", self.verify, Update),
            Route("POST", f"{WEIGHTS_PATH}/publish", self.publish, WeightVersion),
        ]

    async def start(self, awaits_trainer: bool) -> None:
        """Start each worker's weight-updater thread, so that the log shows the bridge before any trainer comes.

        With `awaits_trainer`, nothing is generated until a trainer has verified the weights.
        """
        self._state.whole = not awaits_trainer
        workers = len(await self._engine.workers.run_job(Worker.leave))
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
        """What is served, in which state and version."""
        return ServerInfo(self._engine.info, self._state.name, self._state.version, self._state.owned)

    async def attach(self, claim: Attach) -> Attached:
        """Give the server to a trainer, and drop whatever the last one left unfinished."""
        if os.environ.get("VLLM_ENABLE_SHARED_WEIGHTS") == "0":
            raise UserError(
                "The server was started with VLLM_ENABLE_SHARED_WEIGHTS=0",
                "start it again without that",
                code="sharing_disabled",
            )
        self._state.claim(claim.attempt)
        self._state.closed = claim.closed
        await self._engine.workers.run_job(Worker.leave)  # The last trainer's update may still be writing.
        async with self._switching:
            self._engine.adapters.unstage()
            await self._wake_weights()
            self._state.heard_from(claim.attempt)
            log.info("trainer %s attached", claim.attempt)
            return Attached(self._state.pristine, await self._engine.workers.call(Worker.describe))

    async def open(self, claim: Claim) -> None:
        """Let rollouts in, once a resuming or late trainer has proved its weights."""
        self._state.heard_from(claim.attempt)
        self._state.closed = False

    async def score(self, request: Scoring) -> GenerateReply:
        """The probe, which a closed server answers too."""
        if self._state.name != "serving":
            raise Refused(409, f"The server is {self._state.name}", "publish a version first", code="wrong_state")
        return await self._score_probe(request)

    async def heartbeat(self, claim: Claim) -> None:
        """Keep the trainer attached."""
        self._state.heard_from(claim.attempt)

    async def detach(self, claim: Claim) -> None:
        """Free the server for the next trainer."""
        self._state.heard_from(claim.attempt)
        self._state.owner = None
        log.info("trainer %s detached", claim.attempt)
        await self._engine.workers.call(Worker.leave)

    async def pause(self, claim: Claim) -> None:
        """Stop the forward passes, and forget the cached prefixes."""
        async with self._switching:
            self._state.heard_from(claim.attempt)
            await self._pause(claim.attempt)
            # A single-copy trainer writes to the shared memory itself, so the server has no checksums to wait for.
            self._state.whole |= self._state.owner_shares

    async def publish(self, version: WeightVersion) -> None:
        """Serve the written weights, or the staged adapter, as this version. It ends a pause."""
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
            state.publish(version)

    async def abilities(self, claim: Claim) -> Abilities:
        """Which bridges suit the model, so that a refusal can name one that works."""
        self._state.heard_from(claim.attempt)
        return (await self._engine.workers.call(Worker.abilities))[0]

    async def export(self, claim: Claim) -> list[Manifest]:
        """For single-copy: where each worker's tensors lie in shared memory."""
        self._state.heard_from(claim.attempt)
        manifests = await self._engine.workers.call(Worker.export)
        self._state.owner_shares = True
        return manifests

    async def sentinels(self, claim: Claim) -> list[Sentinels]:
        """Read back the cells that the trainer has marked in each tensor."""
        self._state.heard_from(claim.attempt)
        return await self._engine.workers.call(Worker.sentinels)

    async def verify(self, update: Update) -> None:
        """Compare what the server loaded from its files. Tensors that it cannot read back are left to the probe."""
        self._state.heard_from(update.attempt)
        held = await self._engine.workers.call(Worker.checksums)
        known = {name: each for name, each in update.checksums.items() if name in held[0]}
        if update.checksums and not known:
            raise Unsupported(
                "The server can read back none of the trainer's tensors, so nothing could be compared",
                "run grpo-doctor on this model, and report what it prints",
                code="tensors_unmatched",
            )
        if unknown := [name for name in update.checksums if name not in known]:
            log.warning("%s cannot be read back from the engine, so only the probe checks them", listed(unknown))
        if wrong := mismatches(known, held):
            raise UserError(
                f"The server's {listed(wrong)} differs from the trainer's",
                "start it again on the same files",
                code="weights_differ",
            )
        self._state.whole |= self._state.pristine

    async def _pause(self, writer: str | None) -> None:
        self._state.begin_pause(writer)
        self._engine.adapters.retire()  # It was trained for the base that is about to change.
        await self._engine.pause()

    async def _wake_weights(self) -> None:
        if self._state.asleep == "weights and cache":
            await self._engine.wake_weights()
            self._state.asleep = "cache"
