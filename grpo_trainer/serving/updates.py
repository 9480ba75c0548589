"""The server's half of the update protocol: one trainer at a time, and no half-written weights are ever served."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from typing import Literal

from grpo_trainer.errors import Refused, UserError
from grpo_trainer.net.routes import Route
from grpo_trainer.serving.engine import Engine
from grpo_trainer.wire.weights import (
    TRAINER_SILENCE_SECONDS,
    WEIGHTS_PATH,
    Attached,
    Claim,
    Manifest,
    Sentinels,
    ServerInfo,
    WeightVersion,
)

log = logging.getLogger(__name__)

TORN = "A trainer stopped in the middle of an update, so the weights may be torn; start a trainer to mend them."


class WeightUpdates:
    def __init__(self, engine: Engine, clock: Callable[[], float] = time.monotonic) -> None:
        self._engine = engine
        self._clock = clock
        self._version: WeightVersion | None = None
        self._owner: str | None = None
        self._owner_heard = 0.0
        self._writer: str | None = None  # The attempt that paused the engine, until it publishes.
        self._pristine = True
        self._switching = asyncio.Lock()

    def routes(self) -> list[Route]:
        return [
            Route("GET", WEIGHTS_PATH, self.info),
            Route("POST", f"{WEIGHTS_PATH}/attach", self.attach, Claim),
            Route("POST", f"{WEIGHTS_PATH}/heartbeat", self.heartbeat, Claim),
            Route("POST", f"{WEIGHTS_PATH}/export", self.export, Claim),
            Route("POST", f"{WEIGHTS_PATH}/pause", self.pause, Claim),
            Route("POST", f"{WEIGHTS_PATH}/sentinels", self.sentinels, Claim),
            Route("POST", f"{WEIGHTS_PATH}/publish", self.publish, WeightVersion),
            Route("POST", f"{WEIGHTS_PATH}/detach", self.detach, Claim),
        ]

    @property
    def state(self) -> Literal["serving", "paused", "torn"]:
        if self._writer is None:
            return "serving"
        return "paused" if self._writer == self._owner and self._owner_alive() else "torn"

    def refuses(self, path: str) -> bool:
        """Torn weights close every route but those that mend them."""
        return self.state == "torn" and not path.startswith(WEIGHTS_PATH)

    async def info(self) -> ServerInfo:
        return ServerInfo(self._engine.info, self.state, self._version)

    async def attach(self, claim: Claim) -> Attached:
        if os.environ.get("VLLM_ENABLE_SHARED_WEIGHTS") == "0":
            raise UserError("The server was started with VLLM_ENABLE_SHARED_WEIGHTS=0; start it again without that.")
        if self._owner != claim.attempt and self._owner_alive():
            raise Refused(409, "Another trainer is attached to the server; stop it, or start a server for this one.")
        self._owner, self._owner_heard = claim.attempt, self._clock()
        log.info("trainer %s attached", claim.attempt)
        return Attached(self._pristine)

    async def heartbeat(self, claim: Claim) -> None:
        self._heard_from(claim.attempt)

    async def export(self, claim: Claim) -> Manifest:
        self._heard_from(claim.attempt)
        return await self._engine.export_weights()

    async def pause(self, claim: Claim) -> None:
        async with self._switching:
            self._heard_from(claim.attempt)
            self._writer, self._pristine = claim.attempt, False
            await self._engine.pause()

    async def sentinels(self, claim: Claim) -> Sentinels:
        self._heard_from(claim.attempt)
        return await self._engine.read_sentinels()

    async def publish(self, version: WeightVersion) -> None:
        async with self._switching:
            self._heard_from(version.attempt)
            if self._writer != version.attempt:
                raise Refused(409, f"A version can be published only inside a pause; call {WEIGHTS_PATH}/pause first.")
            await self._engine.resume(version)
            self._version, self._writer = version, None

    async def detach(self, claim: Claim) -> None:
        self._heard_from(claim.attempt)
        self._owner = None
        log.info("trainer %s detached", claim.attempt)

    def _owner_alive(self) -> bool:
        return self._owner is not None and self._clock() - self._owner_heard < TRAINER_SILENCE_SECONDS

    def _heard_from(self, attempt: str) -> None:
        if attempt != self._owner:
            raise Refused(409, "The server was restarted, or another trainer has taken it over; start this one again.")
        self._owner_heard = self._clock()
