"""The trainer's view of a rollout API: ours, or Atropos's own."""

import logging
import time
import uuid
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import UserError
from grpo_trainer.monitoring.checkpoints import Progress
from grpo_trainer.net.client import Client
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.validation import malformed, unfit_for
from grpo_trainer.wire.weights import Claim, WeightVersion

log = logging.getLogger(__name__)

QUIET_SECONDS = 15.0
Check = Callable[[], None]
"""Raises when there is no more point in waiting."""


class Rollouts(Protocol):
    def register(self, run: wire.Registration, dropped_groups: int) -> None:
        """`dropped_groups` is the count that a resumed run goes on from."""

    def batch(self, step: int, check: Check) -> list[wire.Group]:
        """Wait for a step's groups. Every one is fit to train on."""

    def end_round(self, step: int, version: WeightVersion) -> None:
        """The batches up to this step have been trained on, and the server holds this version."""

    def evaluate(self, check: Check) -> list[wire.EvaluationResult]:
        """Have the environments answer their held-out prompts. The weights must not change meanwhile."""

    def dropped_groups(self) -> int:
        """How many have been sampled in vain since the run began."""

    def finish(self) -> None: ...


def connect(config: TrainConfig) -> Rollouts:
    api = Client("the rollout API", config.atropos_url)
    if api.call_patiently("GET", "/", reply_type=wire.Greeting).message == wire.API_NAME:
        return OwnRollouts(api)
    return AtroposRollouts(api)


def registration(config: TrainConfig, progress: Progress, version: WeightVersion, vocab_size: int) -> wire.Registration:
    return wire.Registration(
        batch_size=config.sequences_per_step,
        max_token_len=config.seq_len,
        wandb_group=config.wandb_group or "",
        wandb_project=config.wandb_project or "",
        min_envs=config.min_envs,
        starting_step=progress.step,
        data_positions=progress.data_positions,
        checkpoint_dir=str(config.save_path.resolve()),
        save_checkpoint_interval=config.checkpoint_interval or -1,
        num_steps=config.training_steps,
        weight_version=version,
        max_staleness=config.max_staleness,
        steps_per_publish=config.steps_per_publish,
        vocab_size=vocab_size,
    )


class OwnRollouts:
    """Every call is safe to repeat, so a restart of the API costs only time."""

    def __init__(self, api: Client) -> None:
        self._call = api.call_patiently
        self._attempt = ""
        self._dropped_before = 0

    def register(self, run: wire.Registration, dropped_groups: int) -> None:
        assert run.weight_version is not None
        self._attempt = run.weight_version.attempt
        before = self.dropped_groups()
        self._call("POST", "/register", run)
        after = self.dropped_groups()
        if run.starting_step:
            log.info("dropped %d queued groups of the abandoned attempt", after - before)
        self._dropped_before = (before if run.starting_step else after) - dropped_groups

    def batch(self, step: int, check: Check) -> list[wire.Group]:
        request, waiting = wire.BatchRequest(True, self._attempt, step), Waiting(QUIET_SECONDS)
        while not (reply := self._call("GET", "/batch", request, wire.BatchReply)).batch:
            check()
            waiting.say(reply.waiting_for, news=True)
        return reply.batch

    def end_round(self, step: int, version: WeightVersion) -> None:
        self._call("POST", "/acknowledge", wire.Acknowledgement(step, self._attempt))
        self._call("POST", "/publish", version)

    def evaluate(self, check: Check) -> list[wire.EvaluationResult]:
        request, waiting = wire.EvaluationRequest(uuid.uuid4().hex), Waiting()
        while (reply := self._call("POST", "/evaluate", request, wire.EvaluationReply)).results is None:
            check()
            waiting.say(reply.waiting_for)
        if not reply.results:
            log.warning("no live environment evaluates held-out prompts, so there is no accuracy to report")
        return reply.results

    def dropped_groups(self) -> int:
        return sum(self._call("GET", "/status")["dropped"].values()) - self._dropped_before

    def finish(self) -> None:
        self._call("POST", "/finish", Claim(self._attempt))


class AtroposRollouts:
    """Atropos's run-api keeps nothing through a restart, so losing it ends the run."""

    def __init__(self, api: Client) -> None:
        self._api = api
        self._left_out = 0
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

    def register(self, run: wire.Registration, dropped_groups: int) -> None:
        self._run, self._left_out = run, dropped_groups
        self._api.call("POST", "/register", run)

    def batch(self, step: int, check: Check) -> list[wire.Group]:
        waiting = Waiting(QUIET_SECONDS)
        while not (posted := self._api.call("GET", "/batch", reply_type=dict[str, Any]).get("batch")):
            waiting.say(f"a batch from {self._api.peer}; is an environment running, with a group size that divides it?")
            check()
            time.sleep(RETRY_SECONDS)
        return [group for group in map(self._checked, posted) if group]

    def end_round(self, step: int, version: WeightVersion) -> None:
        """It knows neither acknowledgements nor versions."""

    def evaluate(self, check: Check) -> list[wire.EvaluationResult]:
        return []

    def dropped_groups(self) -> int:
        return self._left_out

    def finish(self) -> None:
        """Environments end when they see the last step."""

    def _checked(self, posted: Any) -> wire.Group | None:
        """It checks nothing that it is sent."""
        try:
            group = msgspec.convert(posted, wire.Group)
            if not (problem := malformed(group) or unfit_for(self._run, group)):
                return group
        except msgspec.ValidationError as error:
            problem = str(error)
        self._left_out += 1
        log.warning("left a group out of the step: %s", problem)
        return None
