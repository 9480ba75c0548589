"""grpo-api."""

import asyncio
import logging

from grpo_trainer.api.service import RolloutService
from grpo_trainer.config.roles import ApiConfig
from grpo_trainer.net.ports import listen
from grpo_trainer.net.server import build_app, serve_until_signalled

log = logging.getLogger(__name__)


def main(config: ApiConfig) -> None:
    listener = listen(config.host, config.port)
    log.info("listening on http://%s:%d", config.host, config.port)
    asyncio.run(serve_until_signalled(build_app(RolloutService().routes()), listener))
