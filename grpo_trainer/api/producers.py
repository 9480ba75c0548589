"""The registered environments, and the room that each has reserved."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from grpo_trainer.errors import Refused
from grpo_trainer.wire.rollouts import EnvRegistration

SILENCE_SECONDS = 15.0
"""An environment that has not called for this long counts as dead, and its room goes to the others."""


@dataclass
class Producer:
    env_id: int
    settings: EnvRegistration
    last_heard: float
    reserved: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return f"{self.settings.desired_name or 'env'}_{self.env_id}"


class Producers:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._by_id: dict[int, Producer] = {}
        self._registered = 0

    def register(self, settings: EnvRegistration) -> Producer:
        producer = self._by_id[self._registered] = Producer(self._registered, settings, self._clock())
        self._registered += 1
        return producer

    def heard_from(self, env_id: int) -> Producer:
        if env_id not in self._by_id:
            raise Refused(404, f"The rollout API knows no environment {env_id}; register with /register-env.")
        producer = self._by_id[env_id]
        producer.last_heard = self._clock()
        return producer

    def disconnect(self, env_id: int) -> bool:
        return self._by_id.pop(env_id, None) is not None

    def alive(self) -> list[Producer]:
        return [each for each in self._by_id.values() if self._clock() - each.last_heard < SILENCE_SECONDS]

    def reserved_sequences(self) -> int:
        return sum(len(each.reserved) * each.settings.group_size for each in self.alive())

    def reserve(self, producer: Producer, room: int, limit: int) -> list[str]:
        """Grant ids for new groups, out of the `room` sequences that the queue can still take."""
        free = room - self.reserved_sequences()
        count = min(limit, -(-free // producer.settings.group_size))  # Rounded up: a remainder must not stall a batch.
        granted = [uuid.uuid4().hex for _ in range(count)]
        producer.reserved.update(granted)
        return granted

    def release(self, group_id: str | None) -> None:
        for producer in self._by_id.values():
            producer.reserved.discard(group_id)
