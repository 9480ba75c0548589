"""The environments: their registrations, which are stored, and their signs of life, which are not."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from grpo_trainer.errors import Refused
from grpo_trainer.rollout_api.store import Store
from grpo_trainer.wire.problems import DataPosition
from grpo_trainer.wire.rollouts import EnvRegistration
from grpo_trainer.wire.weights import WeightVersion

SILENCE_SECONDS = 15.0
"""An environment that has not called for this long counts as dead."""
RESTART_GRACE_SECONDS = 3.0
MOST_ALIVE = 1024
PATIENCE_SECONDS = 300.0
"""One that was asked for groups for this long, and posted none, is no longer waited for."""


@dataclass(eq=False)
class Producer:
    """One registered environment."""

    env_id: int
    name: str
    settings: EnvRegistration
    last_heard: float
    reserved: set[str] = field(default_factory=set)
    seed: int | None = None
    """Of its order of problems."""
    served: float = 0.0
    """Episodes trained on, divided by its share: whoever has least is next."""
    # Those that follow are for Atropos's clients, which poll instead of reserving.
    asked: bool = False
    unanswered_seconds: float = 0.0
    holds_seen: int = 0
    begun_under: WeightVersion | None = None
    """Set while it may still be working on groups of this earlier version."""


class Producers:
    """The registered environments."""

    def __init__(self, store: Store, clock: Callable[[], float] = time.monotonic) -> None:
        self._store = store
        self._clock = clock
        self._by_id: dict[int, Producer] = {}
        heard = clock() - SILENCE_SECONDS + RESTART_GRACE_SECONDS
        for env_id, stored in store.execute("SELECT id, json FROM environments"):
            name, settings = msgspec.json.decode(stored, type=tuple[str, EnvRegistration])
            self._by_id[env_id] = Producer(env_id, name, settings, heard, asked=True)  # It may be in mid-rollout.

    def register(self, settings: EnvRegistration) -> Producer:
        for earlier in list(self._by_id.values()):
            if settings.instance and earlier.settings.instance == settings.instance:
                self.disconnect(earlier.env_id)
        if len(alive := self.alive()) >= MOST_ALIVE:
            cause = f"The rollout API has {MOST_ALIVE} live environments, which is its limit"
            raise Refused(503, cause, "start fewer", code="too_many_environments")
        # Atropos numbers each name apart, and an environment finds its own checkpoints by that name.
        names = (f"{settings.desired_name or 'env'}_{number}" for number in range(len(self._by_id) + 1))
        taken = {each.name for each in alive}
        name = next(name for name in names if name not in taken)
        with self._store.transaction() as ledger:
            env_id = ledger.environments_registered
            ledger.environments_registered += 1
            self._store.execute("INSERT INTO environments VALUES (?, ?)", env_id, msgspec.json.encode((name, settings)))
        producer = Producer(env_id, name, settings, self._clock())
        self._level(producer)
        self._by_id[env_id] = producer
        return producer

    def disconnect(self, env_id: int) -> bool:
        if env_id not in self._by_id:
            return False
        with self._store.transaction():
            self._store.execute("DELETE FROM environments WHERE id = ?", env_id)
        del self._by_id[env_id]
        return True

    def find(self, env_id: int | None) -> Producer | None:
        return None if env_id is None else self._by_id.get(env_id)

    def heard_from(self, env_id: int) -> Producer:
        producer = self.find(env_id)
        if producer is None:
            raise Refused(
                404,
                f"The rollout API knows no environment {env_id}",
                "register with /register-env",
                code="environment_unknown",
            )
        if producer not in self.active():
            self._level(producer)
        if producer.asked:
            producer.unanswered_seconds += self._clock() - producer.last_heard
        producer.last_heard = self._clock()
        return producer

    def claim_position(
        self, producer: Producer, seed: int, shared: bool, positions: list[DataPosition]
    ) -> DataPosition | None:
        """Its own from before the resume; or if it has started afresh too, one of its name that nobody else holds."""
        taken = {each.seed for each in self.alive() if each is not producer and not shared} - {seed}
        free = [
            each for each in positions if each.env_name == producer.settings.desired_name and each.seed not in taken
        ]
        position = min(free, key=lambda each: each.seed != seed, default=None)
        producer.seed = position.seed if position else seed
        return position

    def alive(self) -> list[Producer]:
        return [each for each in self._by_id.values() if self._clock() - each.last_heard < SILENCE_SECONDS]

    def active(self) -> list[Producer]:
        """Those that hold a share of the batches."""
        return [each for each in self.alive() if each.unanswered_seconds < PATIENCE_SECONDS]

    def _level(self, producer: Producer) -> None:
        """Time away earns no backlog."""
        producer.served = max(producer.served, min((each.served for each in self.active()), default=0.0))
