"""A weighted sum of graders, wherever each runs: in a pool of worker processes, or behind a URL."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from grpo_trainer.config.tasks import GraderOptions
from grpo_trainer.grading.failures import FailureLog, as_reward, no_reward
from grpo_trainer.grading.judge import Judge
from grpo_trainer.grading.pool import LocalGrader, Pool
from grpo_trainer.grading.remote import RemoteGrader
from grpo_trainer.grading.specs import JUDGE, MODEL, is_url, label, read_rubric, require_grader
from grpo_trainer.net.async_client import open_session
from grpo_trainer.wire.grading import Failure, Grade, Graded, ScoreRequest


@dataclass(frozen=True)
class Part:
    """One grader of a rubric, with its weight."""

    spec: str
    weight: float
    grader: LocalGrader | RemoteGrader


@dataclass(frozen=True)
class Scores:
    """A rubric's result for a request."""

    total: Graded
    """An item has failed if a grader with a weight failed on it, and has None if no grader applies to it."""
    parts: list[dict[str, float]]
    """For each item, the score of each grader that applies, before its weight. One that failed has 0."""


class Rubric:
    """Adds up weighted graders."""

    def __init__(self, parts: dict[str, Part]) -> None:
        self.parts = parts
        self._failures = FailureLog()

    async def score(self, request: ScoreRequest) -> Scores:
        """Have every grader grade the items."""
        places = range(len(request.items))
        results = await asyncio.gather(*(part.grader.grade(request) for part in self.parts.values()))
        by_item = [{name: graded.grades[at] for name, graded in zip(self.parts, results, strict=True)} for at in places]
        total = Graded(list(map(self._total, by_item)))
        for graded in results:
            total.add_notes(graded, places)
        parts = [
            {name: 0.0 if isinstance(grade, Failure) else grade for name, grade in grades.items() if grade is not None}
            for grades in by_item
        ]
        return Scores(total, parts)

    def weighted_sum(self, scores: dict[str, float]) -> float:
        """Add up scores that stand under their graders' names."""
        return sum(self.parts[name].weight * score for name, score in scores.items())

    def _total(self, grades: dict[str, Grade]) -> Grade:
        scores = {name: grade for name, grade in grades.items() if isinstance(grade, float)}
        failures, total = {}, self.weighted_sum(scores)
        for name, grade in grades.items():
            if isinstance(grade, Failure) and self.parts[name].weight:
                failures[name] = grade
            elif isinstance(grade, Failure):
                self._failures.note(f"the grader {name}", grade, "its weight is 0, so the reward stands")
        if not failures and as_reward(total) is None:
            failures["sum"] = no_reward("the weighted rewards add up to", total)
        for name, failure in failures.items():
            self._failures.note(f"the grader {name}", failure)
        return next(iter(failures.values()), total if scores else None)


@asynccontextmanager
async def open_rubric(weights: dict[str, float], options: GraderOptions) -> AsyncIterator[Rubric]:
    """`weights` has each grader under the name that --reward gives it."""
    for spec in weights:
        require_grader(spec)
    functions = [spec for spec in weights if not (is_url(spec) or spec.startswith((MODEL, JUDGE)))]
    pools = [(functions, options.grader_workers)] + [([spec], 1) for spec in weights if spec.startswith(MODEL)]
    graders: dict[str, LocalGrader | RemoteGrader] = {}
    async with AsyncExitStack() as held:
        for specs, size in pools:
            if specs:
                held.push_async_callback((pool := Pool(specs, size, options)).close)
                await pool.start()
                graders |= {spec: LocalGrader(pool, spec) for spec in specs}
        session = await held.enter_async_context(open_session())
        graders |= {url: RemoteGrader(session, url, options) for url in filter(is_url, weights)}
        parts: dict[str, Part] = {}
        for spec, weight in weights.items():
            name = f"{label(spec)}_{len(parts) + 1}" if label(spec) in parts else label(spec)
            if spec.startswith(JUDGE):
                graders[spec] = Judge(session, name, read_rubric(spec), options)
            parts[name] = Part(spec, weight, graders[spec])
        yield Rubric(parts)
