"""The rollout API's routes: Atropos's, and those that add versions, acknowledgements, pacing and evaluation."""

from functools import partial

from grpo_trainer.api import metrics
from grpo_trainer.api.for_anyone import ForAnyone
from grpo_trainer.api.for_environments import ForEnvironments
from grpo_trainer.api.for_trainer import ForTrainer
from grpo_trainer.api.state import State
from grpo_trainer.api.store import Store
from grpo_trainer.config.options import QueueOptions
from grpo_trainer.net.routes import Route
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.weights import Claim, WeightVersion


class RolloutService:
    def __init__(self, store: Store, options: QueueOptions) -> None:
        self._state = State(store, options)

    def routes(self) -> list[Route]:
        anyone, trainer, environments = ForAnyone(self._state), ForTrainer(self._state), ForEnvironments(self._state)
        route = partial(Route, lenient=True)
        return [
            route("GET", "/", anyone.health),
            route("GET", "/health", anyone.health),
            route("GET", "/status", anyone.status),
            route("GET", "/metrics", anyone.metrics, content_type=metrics.CONTENT_TYPE),
            route("GET", "/info", anyone.info),
            route("GET", "/wandb_info", anyone.wandb_info),
            route("GET", "/latest_example", anyone.latest_example),
            route("GET", "/reset_data", anyone.reset_data, content_type="text/plain"),
            route("POST", "/register", trainer.register, wire.Registration),
            route("GET", "/batch", trainer.batch, wire.BatchRequest, cancellable=True),
            route("POST", "/acknowledge", trainer.acknowledge, wire.Acknowledgement),
            route("POST", "/publish", trainer.publish, WeightVersion),
            route("POST", "/evaluate", trainer.evaluate, wire.EvaluationRequest, cancellable=True),
            route("POST", "/finish", trainer.finish, Claim),
            route("POST", "/register-env", environments.register_env, wire.EnvRegistration),
            route("GET", "/status-env", environments.status_env, wire.EnvReference),
            route("POST", "/disconnect-env", environments.disconnect_env, wire.EnvReference),
            route("POST", "/reserve", environments.reserve, wire.ReserveRequest, cancellable=True),
            route("POST", "/scored_data", environments.scored_data, bytes),
            route("POST", "/scored_data_list", environments.scored_data_list, bytes),
            route("POST", "/evaluation_result", environments.evaluation_result, wire.EvaluationResult),
        ]
