"""The servers that a trainer updates. Of several, one that fails is dropped, and taken back when it returns."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import PeerFailure, Refused, UserError
from grpo_trainer.net.client import Unreachable
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting
from grpo_trainer.threads import in_background
from grpo_trainer.wire.weights import ModelInfo, WorkerInfo

log = logging.getLogger(__name__)

Result = TypeVar("Result")

LONGEST_REST_SECONDS = 300.0


class Servers:
    def __init__(self, config: TrainConfig, resuming: bool) -> None:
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
    def workers(self) -> list[WorkerInfo]:
        return [worker for link in self.links for worker in link.workers]

    def lone_link(self) -> ServerLink:
        self.links = [ServerLink(self._config.server_urls[0], self.attempt, self._resuming)]
        return self.links[0]

    def attach(self, held: ExitStack) -> None:
        if not self.several:
            return held.enter_context(self.lone_link().wait_for(self._config.model_name).attached())
        urls, needed, waiting = self._config.server_urls, _servers_needed(self._config), Waiting()
        keepers = [in_background(partial(self._keep_attached, url)) for url in urls]
        held.callback(wait, keepers, 5)
        held.callback(self._leaving.set)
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

    def admit(self, welcome: Callable[[ServerLink], None]) -> None:
        """Call just before a sync, which is then the newcomers' too."""
        while self.arrived:
            self.links.append(link := self.arrived.pop(0))
            with self.excusing(link, UserError):
                self._require_alike(link)
                welcome(link)
                log.warning("%s has joined, and gets the weights before it serves", link.peer)

    def open(self, restored: bool = False) -> None:
        """Let rollouts in, unless the trainer has yet to restore its weights."""
        self._resuming &= not restored
        if not self._resuming and any(link.closed for link in self.links):
            self.each(ServerLink.open)

    def drop_the_lost(self) -> None:
        if self.several:
            self.in_turn(lambda link: link.require_heard(self._config.sync_timeout))

    def each(self, work: Callable[[ServerLink], Result]) -> list[Result]:
        """On all at once. Returns the results of those that remain."""
        if not self.several:
            return [work(self.links[0])]
        futures = {link: in_background(partial(work, link)) for link in self.links}

        def outcome(link: ServerLink) -> Result:
            while not wait([futures[link]], RETRY_SECONDS).done:
                link.require_heard(self._config.sync_timeout)
            return futures[link].result()

        return self.in_turn(outcome)

    def in_turn(self, work: Callable[[ServerLink], Result]) -> list[Result]:
        results = []
        for link in list(self.links):
            with self.excusing(link):
                results.append(work(link))
        return results

    @contextmanager
    def excusing(self, link: ServerLink, kind: type[Exception] = PeerFailure) -> Iterator[None]:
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
            link, began = ServerLink(url, self.attempt, closed=True), time.monotonic()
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
