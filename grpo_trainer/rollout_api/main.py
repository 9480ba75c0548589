"""grpo-api."""

import asyncio
import logging
from contextlib import closing
from pathlib import Path

from grpo_trainer.config.roles import ApiConfig
from grpo_trainer.net.crowds import CappedListener, bodies_in_turn
from grpo_trainer.net.ports import listen
from grpo_trainer.net.server import build_app, serve_until_signalled
from grpo_trainer.rollout_api.service import RolloutService
from grpo_trainer.rollout_api.store import Store

log = logging.getLogger(__name__)


def main(config: ApiConfig) -> None:
    listener = CappedListener(listen(config.host, config.port))
    # A folder for each port, so that two APIs can start from one working directory.
    with closing(Store(config.queue.state_dir or Path("grpo_api_state", str(config.port)))) as store:
        app = build_app(RolloutService(store, config.queue).routes(), config.demanded_token)
        app.middlewares.append(bodies_in_turn())
        log.info("listening on http://%s:%d, with the queue in %s", config.host, config.port, store.path)
        asyncio.run(serve_until_signalled(app, listener))
