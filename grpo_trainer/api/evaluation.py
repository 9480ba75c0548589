"""The evaluation that the trainer waits for. It is not stored: after a restart the trainer asks again."""

from grpo_trainer.api.producers import Producer
from grpo_trainer.wire.rollouts import EvaluationResult


class Evaluation:
    def __init__(self, evaluation_id: str | None = None) -> None:
        self.id = evaluation_id
        self.results: dict[int, EvaluationResult] = {}

    def is_owed_by(self, producer: Producer) -> bool:
        return self.id is not None and producer.settings.evaluates and producer.env_id not in self.results

    def record(self, result: EvaluationResult) -> None:
        if result.evaluation_id == self.id:
            self.results[result.env_id] = result
