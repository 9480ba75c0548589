"""The trainer's blocking client."""

import errno
import time
from collections.abc import Callable
from typing import Any

import msgspec
import requests

from grpo_trainer.errors import PeerFailure, Refused
from grpo_trainer.net.replies import read_reply, request_headers
from grpo_trainer.net.waiting import FOR_EVER, RETRY_SECONDS, Patience, Waiting, cause_of, errno_of

TIMEOUT_SECONDS = 600.0
PATIENT_TIMEOUT_SECONDS = 60.0


class Unreachable(PeerFailure):
    """The peer gave no answer."""


class Client:
    """Calls one peer, and blocks. It is not to be shared between threads."""

    def __init__(self, role: str, url: str, patience: Patience = FOR_EVER) -> None:
        self.patience = patience
        self.url = url.rstrip("/")
        self.peer = f"{role} at {self.url}"
        self._session = requests.Session()
        self._session.trust_env = False  # A proxy for downloads must not carry traffic between roles.

    def call(
        self, method: str, path: str, body: Any = None, reply_type: Any = Any, timeout: float | None = TIMEOUT_SECONDS
    ) -> Any:
        data = None if body is None else msgspec.json.encode(body)
        # A kept connection can be closed by the peer just as it is reused, which would look like the peer's death.
        headers = {**request_headers(), "Connection": "close"}
        try:
            reply = self._session.request(method, self.url + path, data=data, headers=headers, timeout=timeout)
        except requests.RequestException as error:
            raise Unreachable(
                f"{self.peer} did not answer {path} ({cause_of(error)})",
                "see its log, and start it again",
                code="peer_not_listening" if errno_of(error) == errno.ECONNREFUSED else "peer_unreachable",
            ) from error
        return read_reply(self.peer, path, reply.status_code, reply.content, reply_type)

    def call_patiently(
        self,
        method: str,
        path: str,
        body: Any = None,
        reply_type: Any = Any,
        check: Callable[[], None] = lambda: None,
        news: bool = False,
    ) -> Any:
        """Outwait a peer that is starting, restarting, or cannot serve for now. The call must be safe to repeat.

        `check` raises if the peer will never answer.
        """
        waiting = Waiting(self.patience)
        while True:
            try:
                return self.call(method, path, body, reply_type, timeout=PATIENT_TIMEOUT_SECONDS)
            except Unreachable as error:
                waiting.say(f"{self.peer} to come up ({cause_of(error)})", news)
            except Refused as error:
                if error.status != 503:
                    raise
                waiting.say(f"{self.peer}, which says: {error}")
            check()
            time.sleep(RETRY_SECONDS)
