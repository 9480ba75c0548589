"""The trainer's links to its servers. Of several, one that fails is dropped, and taken back when it returns."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import torch

from grpo_trainer.base.devices import default_device, device_id
from grpo_trainer.base.model_files import canonical_name
from grpo_trainer.base.threads import in_background
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import PeerFailure, Refused, UserError
from grpo_trainer.net.client import PATIENT_TIMEOUT_SECONDS, TIMEOUT_SECONDS, Client, Unreachable
from grpo_trainer.net.ports import is_loopback
from grpo_trainer.net.waiting import FOR_EVER, REPEAT_SECONDS, RETRY_SECONDS, Patience, Waiting
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.transfers import Checksums, FilePart, Update
from grpo_trainer.wire.weights import (
    HEARTBEAT_SECONDS,
    TRAINER_SILENCE_SECONDS,
    WEIGHTS_PATH,
    Attach,
    Attached,
    Claim,
    ModelInfo,
    Scoring,
    ServerInfo,
    WeightVersion,
    WorkerInfo,
)

log = logging.getLogger(__name__)


PART_BYTES = 32 * 2**20
Result = TypeVar("Result")
LONGEST_REST_SECONDS = 300.0


class ServerLink:
    """The trainer's attachment to one server, and its calls to that server's weight routes."""

    def __init__(self, url: str, attempt: str, closed: bool = False, patience: Patience = FOR_EVER) -> None:
        """`closed` keeps the server's other callers out until `open`."""
        self.url, self.attempt, self.closed = url, attempt, closed
        self._patience = patience
        self.peer = self._client().peer

        self.stack = ExitStack()
        """What ends with the attachment."""
        self.dropped = threading.Event()
        self.paused_at: float | None = None
        self._unanswered_since: float | None = None
        """When the first heartbeat was sent that has had no answer, so that a stall of the trainer's is no silence."""
        self._lost: Exception | None = None

    @property
    def is_local(self) -> bool:
        """True if the server's address is this machine's loopback."""
        return is_loopback(urlsplit(self.url).hostname or "")

    def wait_for(self, model_name: str, check: Callable[[], None] = lambda: None) -> Self:
        """`check` raises if the server will never come."""
        self._client().call_patiently("GET", WEIGHTS_PATH, reply_type=ServerInfo, check=check, news=True)
        return self.meet(model_name)

    def meet(self, model_name: str) -> Self:
        """Make sure that the server holds the model. Another machine may keep its folder elsewhere."""
        self.served = self._client().call("GET", WEIGHTS_PATH, None, ServerInfo, PATIENT_TIMEOUT_SECONDS).served
        names = self.served.model, canonical_name(model_name)
        if len(set(names if self.is_local else map(os.path.basename, names))) > 1:
            raise UserError(
                f"{self.peer} holds '{self.served.model}', not '{model_name}'",
                "start it with the trainer's model, or point --vllm-port at the right server",
                code="model_differs",
            )
        return self

    def require_heard(self, seconds: float) -> None:
        """Raise if the heartbeats have found the server gone, or have had no answer for so long."""
        if self._lost:
            raise self._lost
        if (since := self._unanswered_since) and time.monotonic() - since > seconds:
            raise PeerFailure(f"{self.peer} has been silent for --sync-timeout", "see its log", code="peer_silent")

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Be the server's one trainer. Leaving inside a pause marks its weights as torn."""
        attached = self._attach()
        self.pristine, self.workers = attached.pristine, attached.workers
        leaving, self._unanswered_since, self._lost = threading.Event(), None, None
        threading.Thread(target=self._beat, args=(leaving,), daemon=True).start()
        try:
            with self.stack:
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
        """Fail unless the server holds these tensors. One that is quantised in its own way is left to the probe."""
        self.post(f"{WEIGHTS_PATH}/verify", Update(self.attempt, {} if self.served.unlike_the_trainer else sums))

    def upload(self, file: bytes) -> None:
        for offset in range(0, len(file), PART_BYTES):
            self.post(f"{WEIGHTS_PATH}/part", FilePart(self.attempt, offset, file[offset : offset + PART_BYTES]))

    def score(self, request: Scoring) -> GenerateReply:
        """The probe. A busy server may take long to find it a place, so only --stall-timeout limits the wait."""
        waiting = Waiting(self._patience, quiet_seconds=REPEAT_SECONDS)
        reply = in_background(lambda: self.post(f"{WEIGHTS_PATH}/score", request, GenerateReply, timeout=None))
        while not (wait([reply], RETRY_SECONDS).done or self.dropped.is_set()):
            waiting.say(f"{self.peer} to find a place for the probe")
        return reply.result()

    def open(self) -> None:
        self.closed = False
        self.ask("open")

    def _client(self) -> Client:
        """One for each call, as calls come from several threads."""
        return Client("grpo-serve", self.url, self._patience)

    def _attach(self) -> Attached:
        """A trainer that was killed keeps its claim until its silence is noticed, so wait that long."""
        deadline, waiting = time.monotonic() + TRAINER_SILENCE_SECONDS + 1, Waiting(self._patience)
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
            self._unanswered_since = self._unanswered_since or time.monotonic()
            try:
                self.post(f"{WEIGHTS_PATH}/heartbeat", Claim(self.attempt), timeout=TRAINER_SILENCE_SECONDS)
                answered, self._unanswered_since, self._lost = True, None, None
            except (UserError, Refused) as error:
                if leaving.is_set():  # The link may be attached to the server's successor by now.
                    return
                if isinstance(error, Refused) or error.code == "peer_not_listening":
                    self._lost = error
                if answered:
                    log.warning("%s", error)
                answered = False


class Servers:
    """All servers of a run. A call goes to each, and of several, a server that fails is dropped."""

    def __init__(self, config: TrainConfig, resuming: bool, patience: Patience = FOR_EVER) -> None:
        self._patience = patience
        self.attempt = uuid.uuid4().hex[:12]
        self.several = len(config.server_urls) > 1
        self.links: list[ServerLink] = []
        """Those that get every update."""
        self.arrived: list[ServerLink] = []
        """Those that are attached and closed, and have yet to get one."""
        self._config = config
        self._resuming = resuming
        self._failures: dict[str, Exception] = {}
        self._leaving = threading.Event()

    @property
    def served(self) -> ModelInfo:
        return self.links[0].served

    @property
    def dtype(self) -> str:
        """That of the servers' weights, which the trainer's must have. With no server, --dtype chooses it."""
        if self.links:
            return self.served.dtype
        device = default_device().type
        return self._config.serving.dtype_on(device, device == "cpu" or torch.cuda.is_bf16_supported(False))

    @property
    def workers(self) -> list[WorkerInfo]:
        return [worker for link in self.links for worker in link.workers]

    def compete_with(self, ranks: Ranks) -> bool:
        """True if a worker is on the leader's GPU, or on a CPU of which the ranks take more than half of the cores."""
        if ranks.device.type != "cpu":
            return any(worker.device == device_id(ranks.device) for worker in self.workers)
        near = (link for link in self.links if link.is_local)
        takes_most = 2 * ranks.size * torch.get_num_threads() > len(os.sched_getaffinity(0))
        return takes_most and any(worker.device == "cpu" for link in near for worker in link.workers)

    def lone_link(self) -> ServerLink:
        self.links = [ServerLink(self._config.server_urls[0], self.attempt, self._resuming, self._patience)]
        return self.links[0]

    def attach(self, stack: ExitStack) -> None:
        """Wait for the servers, and be their trainer until the stack closes."""
        if not self.several:
            return stack.enter_context(self.lone_link().wait_for(self._config.model_name).attached())
        urls, needed, waiting = self._config.server_urls, _servers_needed(self._config), Waiting(self._patience)
        keepers = [in_background(partial(self._keep_attached, url)) for url in urls]
        stack.callback(wait, keepers, 5)
        stack.callback(self._leaving.set)
        while len(self.arrived) < needed:
            for error in list(self._failures.values()):
                raise error
            absent = [url for url in urls if all(url != link.url for link in self.arrived)]
            waiting.say(f"grpo-serve at {', '.join(absent)}", news=True)
            time.sleep(RETRY_SECONDS)
        while self.arrived:
            self.links.append(self.arrived.pop(0))
            self._require_alike(self.links[-1])
        self.links.sort(key=lambda link: urls.index(link.url))

    def admit(self, prepare: Callable[[ServerLink], None]) -> None:
        """Call just before a sync, which is then the newcomers' too."""
        while self.arrived:
            self.links.append(link := self.arrived.pop(0))
            with self.dropping_on_failure(link, UserError):
                self._require_alike(link)
                prepare(link)
                log.warning("%s has joined, and gets the weights before it serves", link.peer)

    def open(self, restored: bool = False) -> None:
        """Let rollouts in, unless the trainer has yet to restore its weights."""
        self._resuming &= not restored
        if not self._resuming and any(link.closed for link in self.links):
            self.each(ServerLink.open)

    def drop_the_lost(self) -> None:
        """Drop the servers that have gone or fallen silent, and raise if that leaves none."""
        self.in_turn(lambda link: link.require_heard(self._config.bridge.sync_timeout))

    def each(self, work: Callable[[ServerLink], Result], check: Callable[[], None] = lambda: None) -> list[Result]:
        """Do the work on all servers at once. Returns the results of those that remain. `check` may end the wait."""
        futures = {link: in_background(partial(work, link)) for link in self.links}

        def outcome(link: ServerLink) -> Result:
            while not wait([futures[link]], RETRY_SECONDS).done:
                check()
                link.require_heard(self._config.bridge.sync_timeout)
            return futures[link].result()

        return self.in_turn(outcome)

    def in_turn(self, work: Callable[[ServerLink], Result]) -> list[Result]:
        """Do the work on one server after another. Returns the results of those that remain."""
        results = []
        for link in list(self.links):
            with self.dropping_on_failure(link):
                results.append(work(link))
        return results

    @contextmanager
    def dropping_on_failure(self, link: ServerLink, kind: type[Exception] = PeerFailure) -> Iterator[None]:
        """Drop this server if the block fails, unless it is the last."""
        try:
            yield
        except (kind, Refused) as error:
            if self.links == [link]:
                raise
            self.links.remove(link)
            link.dropped.set()
            log.warning("dropped %s, and going on with %d: %s", link.peer, len(self.links), error)

    def _require_alike(self, link: ServerLink) -> None:
        if link.served.dtype != self.served.dtype:
            raise UserError(
                f"{link.peer} serves {link.served.dtype}, unlike the others",
                "give them all one --dtype",
                code="dtype_differs",
            )

    def _keep_attached(self, url: str) -> None:
        """One that keeps failing is tried ever more seldom, since each try costs the others a sync."""
        rest_seconds = 0.0
        while not self._leaving.wait(rest_seconds):
            link, began = ServerLink(url, self.attempt, True, self._patience), time.monotonic()
            try:
                with link.meet(self._config.model_name).attached():
                    self.arrived.append(link)
                    while not (link.dropped.wait(RETRY_SECONDS) or self._leaving.is_set()):
                        pass
                lasted = time.monotonic() - began > LONGEST_REST_SECONDS
                rest_seconds = 1.0 if lasted else min(2 * rest_seconds + 1, LONGEST_REST_SECONDS)
            except Unreachable:
                rest_seconds = 2 * RETRY_SECONDS
            except (UserError, Refused) as error:
                if self.links and str(error) != str(self._failures.get(url)):
                    log.warning("%s", error)
                self._failures[url], rest_seconds = error, 5.0


def _servers_needed(config: TrainConfig) -> int:
    given, listed = os.environ.get("NUM_INFERENCE_NODES") or "0", len(config.server_urls)
    if not given.isdecimal() or int(given) > listed:
        raise UserError(
            f"NUM_INFERENCE_NODES is '{given}', and --vllm-urls lists {listed}",
            f"give 0 to {listed}",
            code="variable_invalid",
        )
    return int(given) or listed
