"""The trainer's view of the rollout API."""

import uuid

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.net.client import Client
from grpo_trainer.net.waiting import Waiting
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.weights import Claim, WeightVersion

QUIET_SECONDS = 10.0


class Rollouts:
    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._api = Client("grpo-api", config.atropos_url)
        self._api.wait_for("/status")
        self._attempt = ""

    def register(self, version: WeightVersion, vocab_size: int) -> None:
        config = self._config
        self._attempt = version.attempt
        registration = wire.Registration(
            batch_size=config.sequences_per_step,
            max_token_len=config.seq_len,
            checkpoint_dir=str(config.save_path),
            save_checkpoint_interval=config.checkpoint_interval or -1,
            num_steps=config.training_steps,
            weight_version=version,
            max_staleness=config.max_staleness,
            steps_per_publish=config.sync_every,
            vocab_size=vocab_size,
        )
        self._api.call("POST", "/register", registration)

    def next_batch(self) -> list[wire.Group]:
        waiting = Waiting(QUIET_SECONDS)
        request = wire.BatchRequest(wait=True, attempt=self._attempt)
        while True:
            reply: wire.BatchReply = self._api.call("GET", "/batch", request, wire.BatchReply)
            if reply.batch:
                return reply.batch
            waiting.say(reply.waiting_for or "a batch")

    def publish(self, version: WeightVersion) -> None:
        self._api.call("POST", "/publish", version)

    def evaluate(self) -> list[wire.EvaluationResult]:
        """Have the environments answer their held-out prompts. The weights must not change meanwhile."""
        request, waiting = wire.EvaluationRequest(uuid.uuid4().hex), Waiting()
        while True:
            reply: wire.EvaluationReply = self._api.call("POST", "/evaluate", request, wire.EvaluationReply)
            if reply.results is not None:
                return reply.results
            waiting.say(reply.waiting_for or "the evaluation")

    def finish(self) -> None:
        self._api.call("POST", "/finish", Claim(self._attempt))
