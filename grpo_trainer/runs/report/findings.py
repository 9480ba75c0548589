"""Says in words what is wrong with a run: from its figures, and from its roles' logs."""

import math
import re
from collections.abc import Iterator
from statistics import fmean, variance

from grpo_trainer.base.logs import read_line
from grpo_trainer.runs.health import RULES
from grpo_trainer.runs.progress import BIASED_REWARD, has_biased_reward
from grpo_trainer.runs.report.records import Run

RECENT_STEPS = 10
MOST_LOG_LINES = 20


def findings(run: Run) -> list[str]:
    """The warnings that a run's records call for."""
    recent = run.steps[-RECENT_STEPS:]
    means = {
        rule: fmean(values)
        for rule in RULES
        if (values := [each[rule.metric] for each in recent if rule.metric in each])
    }
    if run.is_supervised:  # The rules are about sampling.
        means = {}
    lately = [f"{rule.finding.format(mean)}." for rule, mean in means.items() if rule.is_broken_by(mean)]
    when = f"In the last {len(recent)} steps" if len(recent) > 1 else "In the only step"
    return [*run.damage, *(f"{when}, {each}" for each in lately), *_declines(run), *_waste(run)]


def log_findings(run: Run) -> list[str]:
    """The newest warnings and errors of each role, and of those that differ only in their numbers, the last."""
    found: list[str] = []
    for path in sorted((run.path / "logs").glob("*.log")):
        newest: dict[str, str] = {}
        with open(path, errors="replace") as file:
            for line in (each for each in map(read_line, file) if each and each.kind in ("warning", "error")):
                newest.pop(kind := re.sub(r"\d+", "", line.text[:500]), None)
                label = " ended with an error" if line.kind == "error" else ""
                newest[kind] = f"{path.stem}{label}: {line.text[:500].strip()}"
        found += list(newest.values())[-MOST_LOG_LINES:]
    return found


def _declines(run: Run) -> Iterator[str]:
    rewards = run.values("reward/mean")
    if any(map(has_biased_reward, run.steps)):
        yield f"{BIASED_REWARD}."
    elif (span := len(rewards) // 5) >= 4:
        best, last = max((rewards[at * span : (at + 1) * span] for at in range(4)), key=fmean), rewards[-span:]
        # Several standard errors, as the best of four stretches is high by chance too; and a part of the whole range.
        noise = 4 * math.sqrt((variance(best) + variance(last)) / span)
        if fmean(best) - fmean(last) > max(noise, 0.1 * (max(rewards) - min(rewards))):
            yield (
                f"The mean reward fell from {fmean(best):.3g} to {fmean(last):.3g}; an earlier checkpoint may be "
                "better, and a lower --lr or a --kl-coef may hold it."
            )
    if losses := run.series("eval/loss"):
        (best_step, least), (_, latest) = min(losses, key=lambda each: each[1]), losses[-1]
        if latest > 1.05 * least:
            yield (
                f"The held-out loss rose from {least:.3g} at step {best_step} to {latest:.3g}, a sign of "
                "overfitting; train for fewer steps, or lower --lr."
            )
    if len(evaluations := [each for each in run.evaluations if "eval/accuracy" in each]) > 1:
        first, final = evaluations[0]["eval/accuracy"], evaluations[-1]["eval/accuracy"]
        fell = first - final > math.sqrt(2 / max(evaluations[-1].get("eval/prompts", 1), 1))  # Two standard errors.
        if paired := run.verdict.accuracy:
            first, final, fell = paired.before, paired.after, paired.finding == "worse"
        if fell:
            yield (
                f"Held-out accuracy fell from {first:.3g} to {final:.3g}; if the reward rose meanwhile, read the "
                "groups below for what it really pays."
            )


def _waste(run: Run) -> Iterator[str]:
    if count := sum(each.get("train/skipped") == "not_finite" for each in run.steps):
        yield f"The gradient was not finite in {count} of {len(run.steps)} steps; lower --lr, and avoid float16."
    if count := sum(each.get("train/skipped") == "empty" for each in run.steps):
        yield f"There was no token to train on in {count} of {len(run.steps)} steps; see --mask-truncated."
    if count := sum(each.get("train/skipped") == "agrees" for each in run.steps):
        yield f"The student agreed with the teacher in {count} of {len(run.steps)} steps, which changed nothing."
    if dropped := max(run.values("queue/dropped"), default=0):
        yield (
            f"{dropped:,.0f} row(s) were passed over, as they make no prompt; the trainer's log names some."
            if run.is_supervised
            else f"The queue dropped {dropped:,.0f} group(s). A few are usual after a resume; see logs/api.log."
        )
    if too_long := sum(run.values("data/too_long")):
        flags = "--seq-len" if run.is_supervised else "--max-prompt-tokens and --seq-len"
        yield f"{too_long:,.0f} prompt(s) were passed over as too long; see {flags}."
