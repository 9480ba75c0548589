"""The trainer's half of the update protocol, which every bridge uses."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self
from urllib.parse import urlsplit

from grpo_trainer.errors import PeerFailure, Refused, UserError
from grpo_trainer.models.files import canonical_name
from grpo_trainer.net.client import PATIENT_TIMEOUT_SECONDS, TIMEOUT_SECONDS, Client
from grpo_trainer.net.ports import is_loopback
from grpo_trainer.net.waiting import REPEAT_SECONDS, RETRY_SECONDS, Waiting
from grpo_trainer.threads import in_background
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.transfers import Checksums, FilePart, Update
from grpo_trainer.wire.weights import (
    HEARTBEAT_SECONDS,
    TRAINER_SILENCE_SECONDS,
    WEIGHTS_PATH,
    Attach,
    Attached,
    Claim,
    Scoring,
    ServerInfo,
    WeightVersion,
)

log = logging.getLogger(__name__)


PART_BYTES = 32 * 2**20


class ServerLink:
    def __init__(self, url: str, attempt: str, closed: bool = False) -> None:
        """`closed` keeps the server's other callers out until `open`."""
        self.url, self.attempt, self.closed = url, attempt, closed
        self.peer = self._client().peer
        self.shares = False
        self.held = ExitStack()
        """What ends with the attachment."""
        self.dropped = threading.Event()
        self.paused_at: float | None = None
        self._heard_at = time.monotonic()
        self._lost: Exception | None = None

    def wait_for(self, model_name: str, check: Callable[[], None] = lambda: None) -> Self:
        """`check` raises if the server will never come."""
        self._client().call_patiently("GET", WEIGHTS_PATH, reply_type=ServerInfo, check=check)
        return self.meet(model_name)

    def meet(self, model_name: str) -> Self:
        """Make sure that the server holds the model. Another machine may keep its folder elsewhere."""
        self.served = self._client().call("GET", WEIGHTS_PATH, None, ServerInfo, PATIENT_TIMEOUT_SECONDS).served
        names = self.served.model, canonical_name(model_name)
        if len(set(names if is_loopback(urlsplit(self.url).hostname or "") else map(os.path.basename, names))) > 1:
            raise UserError(
                f"{self.peer} holds '{self.served.model}', not '{model_name}'",
                "start it with the trainer's model, or point --vllm-port at the right server",
                code="model_differs",
            )
        return self

    def require_heard(self, seconds: float) -> None:
        if self._lost or time.monotonic() - self._heard_at > seconds:
            raise self._lost or PeerFailure(
                f"{self.peer} has been silent for --sync-timeout", "see its log", code="peer_silent"
            )

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Be the server's one trainer. Leaving inside a pause marks its weights as torn."""
        attached = self._attach()
        self.pristine, self.workers = attached.pristine, attached.workers
        leaving, self._heard_at = threading.Event(), time.monotonic()
        threading.Thread(target=self._beat, args=(leaving,), daemon=True).start()
        try:
            with self.held:
                yield
        finally:
            leaving.set()
            with suppress(UserError, Refused):
                self.post(f"{WEIGHTS_PATH}/detach", Claim(self.attempt), timeout=2)

    def post(self, path: str, body: Any, reply_type: Any = Any, timeout: float | None = TIMEOUT_SECONDS) -> Any:
        return self._client().call("POST", path, body, reply_type, timeout)

    def ask(self, action: str, reply_type: Any = Any) -> Any:
        return self.post(f"{WEIGHTS_PATH}/{action}", Claim(self.attempt), reply_type)

    @property
    def paused(self) -> bool:
        return self.paused_at is not None

    def pause(self, path: str = f"{WEIGHTS_PATH}/pause", body: Any = None) -> None:
        """Does nothing inside a pause. A sleep is a pause by another route."""
        if self.paused_at is None:
            started = time.monotonic()
            self.post(path, body or Claim(self.attempt))
            self.paused_at = started

    def publish(self, version: WeightVersion) -> float:
        """Returns for how long the server stood still."""
        started = self.paused_at or time.monotonic()
        self.post(f"{WEIGHTS_PATH}/publish", version)
        self.paused_at = None
        return time.monotonic() - started

    def verify(self, sums: Checksums) -> None:
        """Fail unless the server holds these tensors. A quantised one holds others, and is left to the probe."""
        self.post(f"{WEIGHTS_PATH}/verify", Update(self.attempt, {} if self.served.quantization else sums))

    def upload(self, file: bytes) -> None:
        for offset in range(0, len(file), PART_BYTES):
            self.post(f"{WEIGHTS_PATH}/part", FilePart(self.attempt, offset, file[offset : offset + PART_BYTES]))

    def score(self, request: Scoring) -> GenerateReply:
        """The probe. A busy server may take long to find it a place, so it waits while heartbeats are answered."""
        waiting = Waiting(quiet_seconds=REPEAT_SECONDS)
        reply = in_background(lambda: self.post(f"{WEIGHTS_PATH}/score", request, GenerateReply, timeout=None))
        while not wait([reply], RETRY_SECONDS).done:
            if time.monotonic() - self._heard_at > TIMEOUT_SECONDS:
                raise PeerFailure(
                    f"{self.peer} answers neither the probe nor heartbeats", "see its log", code="peer_silent"
                )
            waiting.say(f"{self.peer} to find a place for the probe")
        return reply.result()

    def open(self) -> None:
        self.closed = False
        self.ask("open")

    def _client(self) -> Client:
        """One for each call, as calls come from several threads."""
        return Client("grpo-serve", self.url)

    def _attach(self) -> Attached:
        """A trainer that was killed keeps its claim until its silence is noticed, so wait that long."""
        deadline, waiting = time.monotonic() + TRAINER_SILENCE_SECONDS + 1, Waiting()
        while True:
            try:
                return self.post(f"{WEIGHTS_PATH}/attach", Attach(self.attempt, self.closed), Attached)
            except Refused as error:
                if error.status != 409 or time.monotonic() > deadline:
                    raise
            waiting.say("the server's last trainer to let go")
            time.sleep(RETRY_SECONDS)

    def _beat(self, leaving: threading.Event) -> None:
        answered = True
        while not leaving.wait(HEARTBEAT_SECONDS):
            try:
                self.post(f"{WEIGHTS_PATH}/heartbeat", Claim(self.attempt), timeout=TRAINER_SILENCE_SECONDS)
                answered, self._heard_at = True, time.monotonic()
            except (UserError, Refused) as error:  # If it lasts, the next update fails.
                if isinstance(error, Refused) or error.code == "peer_not_listening":
                    self._lost = error
                if answered and not leaving.is_set():
                    log.warning("%s", error)
                answered = False
