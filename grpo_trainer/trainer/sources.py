"""Where a trainer's batches come from: our rollout API, or Atropos's own. SFT's source is in sft_source.py."""

import hashlib
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache

import msgspec

from grpo_trainer.base.pictures import require_whole
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import UserError
from grpo_trainer.net.client import Client
from grpo_trainer.net.waiting import RETRY_SECONDS, Patience, Waiting
from grpo_trainer.runs.checkpoints import Progress
from grpo_trainer.wire import limits
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.atropos import BatchReply, PostedGroup, to_group
from grpo_trainer.wire.episodes import Episode, Group
from grpo_trainer.wire.images import Image
from grpo_trainer.wire.posted_checks import malformed, unfit_for
from grpo_trainer.wire.posted_images import read_images
from grpo_trainer.wire.weights import Claim, WeightVersion

log = logging.getLogger(__name__)

QUIET_SECONDS = 15.0
PAST_THE_END = limits.SEQUENCES_A_STEP
"""The page that starts here is empty, and says only that the batch is complete."""


class Source(ABC):
    """Batches of groups. While it waits, it calls `check`, which raises when there is no more point in that."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self.check: Callable[[], None] = lambda: None
        self.dropped_groups = 0
        """How many groups had been sampled in vain at the last batch, since the run began."""
        self.waited_seconds = 0.0
        """How long `next_batch` and `acknowledge` have taken in all."""
        self.unrecorded: dict[int, list[Group]] = {}
        """The batches that have been handed out, by step, until the run puts them on record."""
        self.takes_images = False
        """True if the model has its vision tower. It is set before `register`."""
        self.held_out: list[Episode] = []
        """Demonstrations whose loss stands for an evaluation, where no environment makes one."""

    def next_batch(self, step: int) -> list[Group]:
        """Wait for a step's groups. Every one is fit to train on."""
        asked = time.monotonic()
        # A loop that records nothing must not keep every batch.
        recent = range(step - self._config.bridge.steps_per_publish, step)
        self.unrecorded = {earlier: groups for earlier, groups in self.unrecorded.items() if earlier in recent}
        groups = self._groups(step)
        self.waited_seconds += time.monotonic() - asked
        self.unrecorded[step] = groups
        return groups

    @abstractmethod
    def register(self, progress: Progress, version: WeightVersion, vocab_size: int) -> None:
        """Begin the run, or go on from `progress`."""

    @abstractmethod
    def acknowledge(self, step: int, version: WeightVersion) -> None:
        """Say that the batches up to this step have been trained on, and that the servers hold this version."""

    @abstractmethod
    def evaluate(self) -> list[wire.EvaluationResult]:
        """Have the environments answer their held-out problems. The weights must not change meanwhile."""

    @abstractmethod
    def finish(self) -> None:
        """Let the environments end."""

    @abstractmethod
    def _groups(self, step: int) -> list[Group]:
        """The step's groups."""


class ApiSource(Source):
    """A rollout API, to which environments post their groups."""

    def __init__(self, api: Client, config: TrainConfig) -> None:
        super().__init__(config)
        self._api = api
        self._previewed: dict[bytes, Group] = {}
        """By their digests. The batch that follows has these very objects."""
        self._previews_hold = True

    def _groups(self, step: int) -> list[Group]:
        fetch, known, self._previewed = cache(self._image), self._previewed, {}
        groups = []
        for posted in self._fetch(step):
            digest = _digest(posted) if known else b""
            groups.append(known.pop(digest) if digest in known else to_group(posted, self._config.temperature, fetch))
        if known:  # An environment posts more than it is asked for, and will again.
            self._previews_hold = False
            log.warning("step %d's batch lacks groups that came first, so steps now wait for their whole batch", step)
        return groups

    def _image(self, reference: str) -> Image:
        return Image.parse(self._api.call_patiently("GET", "/image", wire.ImageRequest(reference))["url"])

    @abstractmethod
    def _fetch(self, step: int) -> Iterator[PostedGroup]:
        """The step's groups, each decoded only when it is wanted, so that a whole batch is never held as lists."""

    def _registration(self, progress: Progress, version: WeightVersion, vocab_size: int) -> wire.Registration:
        config, records = self._config, self._config.records
        return wire.Registration(
            batch_size=config.episodes_per_step,
            max_token_len=config.seq_len,
            wandb_group=records.wandb_group or "",
            wandb_project=records.wandb_project or "",
            min_envs=config.min_envs or 1,
            only_evaluates=config.is_supervised,
            starting_step=progress.step,
            data_positions=[] if config.is_supervised else progress.data_positions,
            tie_histories=progress.tie_histories,
            checkpoint_dir=str(records.save_path.resolve()),
            save_checkpoint_interval=records.checkpoint_interval or -1,
            num_steps=config.training_steps,
            weight_version=version,
            max_staleness=config.max_staleness,
            steps_per_publish=config.bridge.steps_per_publish,
            vocab_size=vocab_size,
            takes_images=self.takes_images,
        )


def open_source(config: TrainConfig, patience: Patience) -> Source:
    """Wait for the rollout API, and find out whose it is."""
    api = Client("the rollout API", config.atropos_url, patience)
    ours = api.call_patiently("GET", "/", reply_type=wire.Greeting).message == wire.API_NAME
    return (QueueSource if ours else AtroposSource)(api, config)


class QueueSource(ApiSource):
    """Our rollout API. Every call is safe to repeat, so a restart of the API costs only time."""

    def register(self, progress: Progress, version: WeightVersion, vocab_size: int) -> None:
        self._attempt, self._call = version.attempt, self._api.call_patiently
        self._acknowledged, self._lacks_evaluation = progress.step, False
        before = self._dropped_by_api()
        self._call("POST", "/register", self._registration(progress, version, vocab_size))
        after = self._dropped_by_api()
        if progress.step:
            log.info("dropped %d queued groups of the abandoned attempt", after - before)
        self._dropped_before = (before if progress.step else after) - progress.dropped_groups

    def acknowledge(self, step: int, version: WeightVersion) -> None:
        asked = time.monotonic()
        if not self._config.is_supervised:  # It takes no batches.
            self._call("POST", "/acknowledge", wire.Acknowledgement(step, self._attempt))
        self._call("POST", "/publish", version)
        self._acknowledged = step
        self.waited_seconds += time.monotonic() - asked

    def evaluate(self) -> list[wire.EvaluationResult]:
        request, waiting = wire.EvaluationRequest(uuid.uuid4().hex), Waiting(self._api.patience)
        while (reply := self._call("POST", "/evaluate", request, wire.EvaluationReply)).results is None:
            self.check()
            waiting.say(reply.waiting_for)
        if not (reply.results or self._lacks_evaluation):
            self._lacks_evaluation = True
            log.warning("no live environment evaluates held-out prompts, so there is no accuracy to report")
        return reply.results

    def finish(self) -> None:
        self._call("POST", "/finish", Claim(self._attempt))

    def previews(self, step: int) -> Iterator[list[Group]]:
        """Wait for a step's batch, and meanwhile yield the groups that arrive for it.

        None comes before a long poll has passed in vain, so groups that end together stay together.
        """
        fetch, seen, waits = cache(self._image), 0, True
        while self._previews_hold:
            asked = time.monotonic()
            reply = self._await_batch(wire.BatchRequest(waits, self._attempt, step, PAST_THE_END, seen))
            posted = [msgspec.json.decode(text, type=PostedGroup) for text in reply.preview]
            groups = [to_group(each, self._config.temperature, fetch) for each in posted]
            self._previewed.update(zip(map(_digest, posted), groups, strict=True))
            del posted  # As lists, it takes several times the memory.
            self.waited_seconds += time.monotonic() - asked
            if not groups:
                return
            seen, waits = seen + len(groups), False
            yield groups

    def _fetch(self, step: int) -> Iterator[PostedGroup]:
        start: int | None = 0
        while start is not None:
            page = self._await_batch(wire.BatchRequest(True, self._attempt, step, start))
            yield from (msgspec.json.decode(text, type=PostedGroup) for text in page.batch or [])
            start = page.next_start
        self.dropped_groups = self._dropped_by_api() - self._dropped_before

    def _await_batch(self, request: wire.BatchRequest) -> BatchReply:
        """Ask until the reply has a page, or else a preview."""
        waiting = Waiting(self._api.patience, QUIET_SECONDS)
        while (reply := self._call("GET", "/batch", request, BatchReply)).batch is None:
            self.check()
            if reply.preview:
                break
            request.wait = True
            forgotten = (request.step or 0) > self._acknowledged + self._config.bridge.steps_per_publish
            hint = f"; the loop has not called acknowledge() since step {self._acknowledged}" if forgotten else ""
            waiting.say(f"{reply.waiting_for}{hint}", news=True)
        return reply

    def _dropped_by_api(self) -> int:
        return sum(self._call("GET", "/status")["dropped"].values())


class AtroposSource(ApiSource):
    """Atropos's run-api. It keeps nothing through a restart, so losing it ends the run."""

    def __init__(self, api: Client, config: TrainConfig) -> None:
        super().__init__(api, config)
        # It ignores a second registration, and would serve the first run's groups at the first run's size.
        if api.call("GET", "/info", reply_type=wire.RunInfo).batch_size != -1:
            raise UserError(
                f"Atropos's API at {api.url} holds an earlier run",
                "restart it, or GET its /reset_data",
                code="api_holds_earlier_run",
            )
        log.warning(
            "%s is Atropos's own, so there are no weight versions (--max-staleness is not enforced, and no gap is "
            "reported), no acknowledgements (a crash loses batches) and no evaluation; grpo-api has them",
            api.peer,
        )

    def register(self, progress: Progress, version: WeightVersion, vocab_size: int) -> None:
        self._run, self.dropped_groups = self._registration(progress, version, vocab_size), progress.dropped_groups
        self._api.call("POST", "/register", self._run)

    def acknowledge(self, step: int, version: WeightVersion) -> None:
        """It knows neither acknowledgements nor versions."""

    def evaluate(self) -> list[wire.EvaluationResult]:
        return []

    def finish(self) -> None:
        """Environments end when they see the last step."""

    def _fetch(self, step: int) -> Iterator[PostedGroup]:
        waiting = Waiting(self._api.patience, QUIET_SECONDS)
        while not (posted := self._api.call("GET", "/batch", reply_type=BatchReply).batch):
            what = f"a batch from {self._api.peer}; is an environment running, with a group size that divides it?"
            waiting.say(what, news=True)
            self.check()
            time.sleep(RETRY_SECONDS)
        return filter(None, map(self._checked, posted))

    def _checked(self, text: msgspec.Raw) -> PostedGroup | None:
        """Atropos's API checks nothing that it is sent."""
        try:
            group = msgspec.json.decode(text, type=PostedGroup)
            if not (problem := malformed(group) or unfit_for(self._run, group)):
                for image in {each for row in read_images(group.images, len(group.tokens)) for each in row}:
                    require_whole(image.content)
                return group
        except (msgspec.DecodeError, UnicodeError, UserError) as error:
            problem = str(error)
        self.dropped_groups += 1
        log.warning("left a group out of the step: %s", problem)
        return None


def _digest(posted: PostedGroup) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(posted)).digest()
