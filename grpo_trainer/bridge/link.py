"""The trainer's half of the update protocol, which every bridge uses."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

from torch import Tensor

from grpo_trainer.bridge.checksums import checksums
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.model_files import canonical_name
from grpo_trainer.net.client import TIMEOUT_SECONDS, Client
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.transfers import Update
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


class ServerLink:
    def __init__(self, url: str, closed: bool = False) -> None:
        """`closed` keeps the server's other callers out until `open`."""
        self._closed = closed
        self.attempt = uuid.uuid4().hex[:12]
        self.shares = False
        self._url = url
        self.peer = self._client().peer
        self._paused_at: float | None = None

    def wait_for(self, model_name: str, check: Callable[[], None] = lambda: None) -> Self:
        """Wait for the server, and make sure that it holds the model. `check` raises if it will never come."""
        self.served = self._client().call_patiently("GET", WEIGHTS_PATH, reply_type=ServerInfo, check=check).served
        if self.served.model != canonical_name(model_name):
            raise UserError(
                f"{self.peer} holds '{self.served.model}', not '{model_name}'; "
                "start it with the trainer's model, or point --vllm-port at the right server."
            )
        return self

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Be the server's one trainer. Leaving inside a pause marks its weights as torn."""
        attached = self._attach()
        self.pristine, self.workers = attached.pristine, attached.workers
        leaving = threading.Event()
        threading.Thread(target=self._beat, args=(leaving,), daemon=True).start()
        try:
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
        return self._paused_at is not None

    def pause(self, path: str = f"{WEIGHTS_PATH}/pause", body: Any = None) -> None:
        """Does nothing inside a pause. A sleep is a pause by another route."""
        if self._paused_at is None:
            started = time.monotonic()
            self.post(path, body or Claim(self.attempt))
            self._paused_at = started

    def publish(self, version: WeightVersion) -> float:
        """Returns for how long the server stood still."""
        started = self._paused_at or time.monotonic()
        self.post(f"{WEIGHTS_PATH}/publish", version)
        self._paused_at = None
        return time.monotonic() - started

    def verify(self, tensors: Mapping[str, Tensor]) -> None:
        """Fail unless the server holds these tensors. A quantised one holds others, and is left to the probe."""
        self.post(
            f"{WEIGHTS_PATH}/verify", Update(self.attempt, {} if self.served.quantization else checksums(tensors))
        )

    def score(self, prompt: str | list[int]) -> GenerateReply:
        return self.post(f"{WEIGHTS_PATH}/score", Scoring(prompt), GenerateReply)

    def open(self) -> None:
        self._closed = False
        self.ask("open")

    def _client(self) -> Client:
        """One for each call, as calls come from several threads."""
        return Client("grpo-serve", self._url)

    def _attach(self) -> Attached:
        """A trainer that was killed keeps its claim until its silence is noticed, so wait that long."""
        deadline, waiting = time.monotonic() + TRAINER_SILENCE_SECONDS + 1, Waiting()
        while True:
            try:
                return self.post(f"{WEIGHTS_PATH}/attach", Attach(self.attempt, self._closed), Attached)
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
                answered = True
            except (UserError, Refused) as error:  # If it lasts, the next update ends the run.
                if answered and not leaving.is_set():
                    log.warning("%s", error)
                answered = False
