"""The verdict: two evaluations compared problem by problem, in figures and in plain words."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

import msgspec

from grpo_trainer.runs.intervals import paired_interval, pass_at, tries_up_to
from grpo_trainer.wire.rollouts import ProblemResult

Pairs = list[tuple[ProblemResult, ProblemResult]]
Finding = Literal["better", "worse", "undecided"]
_OPENINGS = {"better": "Better", "worse": "Worse"}
_SAME_SCORE = 1e-12
"""As a share of the scores' range. The means of equal scores may differ in their last bit."""


@dataclass(frozen=True)
class Comparison:
    """One measure of the same problems, before and after."""

    finding: Finding
    """Undecided exactly if the interval holds 0."""
    problems: int
    before: float
    after: float
    gain: float
    interval_95: tuple[float, float]
    won: int
    lost: int

    def in_words(self, measure: str) -> str:
        """A sentence, in which the figures are called `measure`."""
        problems = f"{self.problems:,} problem{'s' * (self.problems != 1)}"
        opening = _OPENINGS.get(self.finding, f"{problems} cannot tell the two apart")
        low, high = self.interval_95
        return (
            f"{opening}: {measure} went from {self.before:.3f} to {self.after:.3f}, a gain of {self.gain:+.3f} "
            f"(95% interval {low:+.3f} to {high:+.3f}), with {self.won:,} won and {self.lost:,} lost of {problems}."
        )


@dataclass(frozen=True)
class Verdict:
    """What two evaluations show. Without an `accuracy` there was nothing to compare, and the sentence says why."""

    sentence: str
    accuracy: Comparison | None = None
    score: Comparison | None = None
    """Of the first grader's own scores, if it gives others than 0 and 1."""
    pass_at: dict[int, Comparison] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """More sentences: on the other measures, and on what may have distorted the comparison."""

    @property
    def lines(self) -> list[str]:
        """All of its words."""
        return [self.sentence, *self.notes]

    def as_dict(self) -> dict[str, Any]:
        """The public form, with the accuracy's figures at the top. They are None if nothing was compared."""
        fields = dataclasses.asdict(self)
        accuracy = fields.pop("accuracy") or dict.fromkeys(each.name for each in dataclasses.fields(Comparison))
        return accuracy | fields


def compare(before: Sequence[float], after: Sequence[float], span: float = 1.0) -> Comparison:
    """Each problem has a figure in both, and `span` is the width of the range that figures lie in."""
    differences = [new - old for old, new in zip(before, after, strict=True)]
    low, high = paired_interval(differences, span)
    finding: Finding = "better" if low > 0 else "worse" if high < 0 else "undecided"
    won, lost = (sum(sign * each > _SAME_SCORE * span for each in differences) for sign in (1, -1))
    return Comparison(finding, len(before), fmean(before), fmean(after), fmean(differences), (low, high), won, lost)


def judge(before: list[ProblemResult], after: list[ProblemResult], samples: int = 1) -> Verdict:
    """Compare the problems that both evaluations have. Each has drawn `samples` answers to a problem."""
    old, new = by_identity(before), by_identity(after)
    if not (pairs := [(old[identity], new[identity]) for identity in old if identity in new]):
        return Verdict(
            "No verdict: the two evaluations have no problem in common; the held-out problems, the environment's "
            "name or its first grader has changed."
        )
    accuracy, score = _compared(pairs, lambda each: each.correct / len(each.scores)), _compared_scores(pairs)
    passes = {k: _compared_passes(pairs, k) for k in tries_up_to(samples)} if samples > 1 else {}
    notes = [score.in_words("the first grader's mean score")] if score else []
    if passes:
        notes += [passes[samples].in_words(f"pass@{samples}"), _narrowing(samples, accuracy, passes[samples])]
    notes += _distortions(pairs, len(old) + len(new) - 2 * len(pairs))
    return Verdict(accuracy.in_words("accuracy"), accuracy, score, passes, notes)


def by_identity(problems: list[ProblemResult]) -> dict[str, ProblemResult]:
    """Pool the results of a problem that is listed twice, or that replicas have each answered: it is one problem."""
    pooled: dict[str, ProblemResult] = {}
    for each in problems:
        if earlier := pooled.get(each.id):
            earlier.scores += each.scores
            earlier.failed += each.failed
        else:
            pooled[each.id] = msgspec.structs.replace(each, scores=list(each.scores))
    return pooled


def _compared(pairs: Pairs, measure: Callable[[ProblemResult], float], span: float = 1.0) -> Comparison:
    return compare([measure(old) for old, _ in pairs], [measure(new) for _, new in pairs], span)


def _compared_passes(pairs: Pairs, k: int) -> Comparison:
    return _compared(pairs, lambda each: pass_at(k, len(each.scores), each.correct))


def _compared_scores(pairs: Pairs) -> Comparison | None:
    """No grader states its range, so that of both evaluations stands for it. It is the same if they swap places."""
    scores = [score for pair in pairs for each in pair for score in each.scores]
    worst = min([0.0, *(each for each in scores if each is not None)])  # Breaking off must not pay, as in training.
    seen = {worst if each is None else each for each in scores}
    if seen <= {0, 1} or len(seen) == 1:
        return None
    return _compared(
        pairs, lambda each: fmean(worst if score is None else score for score in each.scores), max(seen) - min(seen)
    )


def _narrowing(k: int, first_try: Comparison, any_try: Comparison) -> str:
    if any_try.finding == "worse" and first_try.finding != "worse":
        return f"Sampling has narrowed: {k} tries solve fewer problems than before, though one try is not shown worse."
    if first_try.finding == "better" and any_try.finding == "undecided":
        return f"Sampling may only have sharpened: one try does better, but {k} tries are not shown to solve more."
    if any_try.finding == "better":
        return f"Sampling has not narrowed: {k} tries solve more problems than before."
    if any_try.finding == "worse":
        return f"This is more than a narrowing of sampling: one try does worse, and so do {k}."
    return "Nothing shows that sampling has narrowed."


def _distortions(pairs: Pairs, unpaired: int) -> Iterator[str]:
    if unpaired:
        yield f"{unpaired:,} problem(s) are in only one of the two evaluations, and are left out."
    before, after = (sum(each.failed for each in side) for side in zip(*pairs, strict=True))
    if before or after:
        yield f"A tool or a grader failed in {before:,} episode(s) before and {after:,} after, which may tilt this."
