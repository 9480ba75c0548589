"""grpo-reward: the graders as a service."""

import asyncio
import logging
from functools import partial

from grpo_trainer.config.roles import RewardConfig
from grpo_trainer.errors import UserError
from grpo_trainer.grading.rubric import Rubric, open_rubric
from grpo_trainer.net.ports import listen
from grpo_trainer.net.routes import Route
from grpo_trainer.net.server import build_app, serve_until_signalled
from grpo_trainer.wire.atropos import too_deep
from grpo_trainer.wire.grading import ScoreReply, ScoreRequest
from grpo_trainer.wire.limits import NESTING

log = logging.getLogger(__name__)


def main(config: RewardConfig) -> None:
    listen(config.host, config.port).close()
    asyncio.run(_serve(config))


async def _serve(config: RewardConfig) -> None:
    async with open_rubric(config.graders.weighted_rewards, config.graders) as rubric:
        listener = listen(config.host, config.port)
        log.info("listening on http://%s:%d", config.host, config.port)
        await serve_until_signalled(build_app(routes(rubric), config.demanded_token), listener)


def routes(rubric: Rubric) -> list[Route]:
    return [Route("GET", "/health", _health), Route("POST", "/score", partial(_score, rubric), ScoreRequest)]


async def _health() -> dict[str, str]:
    return {}


async def _score(rubric: Rubric, request: ScoreRequest) -> ScoreReply:
    for at, item in enumerate(request.items):
        if not isinstance(item.get("completion"), str):
            raise UserError(f"items[{at}] has no completion", "send the text of each answer", code="request_invalid")
        if too_deep(item):
            raise UserError(f"items[{at}] is nested over {NESTING} levels deep.", code="over_limit")
    if not request.items:
        return ScoreReply([])
    scores = await rubric.score([{"prompt": "", "answer": ""} | item for item in request.items])
    return ScoreReply(
        [None if at in scores.failures else each for at, each in enumerate(scores.totals)], scores.failures
    )
