"""grpo-reward: the graders as a service."""

import asyncio
import logging
from functools import partial

from grpo_trainer.config.roles import RewardConfig
from grpo_trainer.errors import UserError
from grpo_trainer.grading.rubric import Rubric, open_rubric
from grpo_trainer.grading.trial import settle_conventions
from grpo_trainer.net.ports import listen
from grpo_trainer.net.routes import Route
from grpo_trainer.net.server import build_app, serve_until_signalled
from grpo_trainer.wire.grading import Failure, ScoreReply, ScoreRequest
from grpo_trainer.wire.limits import NESTING, too_deep
from grpo_trainer.wire.problems import Problem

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
    score = partial(_score, rubric, _Trials(rubric))
    return [Route("GET", "/health", _health), Route("POST", "/score", score, ScoreRequest, cancellable=True)]


class _Trials:
    """A service has no problems at its start, so the first request with each type of answer is its graders' trial."""

    def __init__(self, rubric: Rubric) -> None:
        self._rubric = rubric
        self._by_type: dict[type, asyncio.Future[None]] = {}

    async def before(self, request: ScoreRequest) -> None:
        if (kind := type(request.typed_answer)) not in self._by_type:
            item = request.items[0]
            problem = Problem(item["prompt"], item["answer"], item, as_given={"answer": request.typed_answer})
            self._by_type[kind] = asyncio.ensure_future(
                settle_conventions(self._rubric, problem.showing(request.images))
            )
        await asyncio.shield(self._by_type[kind])


async def _health() -> dict[str, str]:
    return {}


async def _score(rubric: Rubric, trials: _Trials, request: ScoreRequest) -> ScoreReply:
    for at, item in enumerate(request.items):
        if not isinstance(item.get("completion"), str):
            raise UserError(f"items[{at}] has no completion", "send the text of each answer", code="request_invalid")
        if too_deep(item) or too_deep(request.typed_answer) or too_deep(request.transcripts[at : at + 1]):
            raise UserError(f"items[{at}] is nested over {NESTING} levels deep.", code="over_limit")
    if not request.items:
        return ScoreReply([])
    request.items = [{"prompt": "", "answer": ""} | item for item in request.items]
    await trials.before(request)
    total = (await rubric.score(request)).total
    return ScoreReply(
        [None if isinstance(grade, Failure) else grade or 0.0 for grade in total.grades],
        {at: grade for at, grade in enumerate(total.grades) if isinstance(grade, Failure)},
        [at for at, grade in enumerate(total.grades) if grade is None],
        total.logged,
        total.metrics,
    )
