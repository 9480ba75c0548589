"""The trainer's half of the update protocol, which every bridge uses."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from grpo_trainer.errors import Refused, UserError
from grpo_trainer.model_files import canonical_name
from grpo_trainer.net.client import Client
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.weights import (
    HEARTBEAT_SECONDS,
    TRAINER_SILENCE_SECONDS,
    WEIGHTS_PATH,
    Attached,
    Claim,
    ServerInfo,
    WeightVersion,
)

log = logging.getLogger(__name__)


class ServerLink:
    def __init__(self, url: str, model_name: str) -> None:
        """Wait for the server, and make sure that it holds the model."""
        self.attempt = uuid.uuid4().hex[:12]
        self._client = Client("grpo-serve", url)
        self.served = self._client.call_patiently("GET", WEIGHTS_PATH, reply_type=ServerInfo).served
        if self.served.model != canonical_name(model_name):
            raise UserError(
                f"{self._client.peer} holds '{self.served.model}', not '{model_name}'; "
                "start it with the trainer's model, or point --vllm-port at the right server."
            )

    @contextmanager
    def attached(self) -> Iterator[Attached]:
        """Be the server's one trainer. Leaving inside a pause marks its weights as torn."""
        attached = self._attach()
        leaving = threading.Event()
        threading.Thread(target=self._beat, args=(leaving,), daemon=True).start()
        try:
            yield attached
        finally:
            leaving.set()
            with suppress(UserError, Refused):
                self._client.call("POST", f"{WEIGHTS_PATH}/detach", Claim(self.attempt), timeout=2)

    def ask(self, action: str, reply_type: Any = Any) -> Any:
        return self._client.call("POST", f"{WEIGHTS_PATH}/{action}", Claim(self.attempt), reply_type)

    def publish(self, version: WeightVersion) -> None:
        """End the pause."""
        self._client.call("POST", f"{WEIGHTS_PATH}/publish", version)

    def score(self, prompt: str | list[int]) -> GenerateReply:
        request = {"prompt": prompt, "prompt_logprobs": 0, "max_tokens": 1, "temperature": 0}
        return self._client.call("POST", "/generate", request, GenerateReply)

    def _attach(self) -> Attached:
        """A trainer that was killed keeps its claim until its silence is noticed, so wait that long."""
        deadline, waiting = time.monotonic() + TRAINER_SILENCE_SECONDS + 1, Waiting()
        while True:
            try:
                return self.ask("attach", Attached)
            except Refused as error:
                if error.status != 409 or time.monotonic() > deadline:
                    raise
            waiting.say("the server's last trainer to let go")
            time.sleep(RETRY_SECONDS)

    def _beat(self, leaving: threading.Event) -> None:
        client = Client("grpo-serve", self._client.url)
        answered = True
        while not leaving.wait(HEARTBEAT_SECONDS):
            try:
                client.call("POST", f"{WEIGHTS_PATH}/heartbeat", Claim(self.attempt), timeout=TRAINER_SILENCE_SECONDS)
                answered = True
            except (UserError, Refused) as error:  # If it lasts, the next update ends the run.
                if answered and not leaving.is_set():
                    log.warning("%s", error)
                answered = False
