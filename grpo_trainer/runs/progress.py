"""A run's figures in words: one line for a line of metrics.jsonl, and lengths of time."""

from typing import Any

from grpo_trainer.base.logs import printable

SKIPPED = {
    "empty": "skipped: no token to train on",
    "tied": "skipped: every group is tied",
    "agrees": "skipped: the student agrees with the teacher",
    "not_finite": "skipped: the gradient is not finite",
}
BIASED_REWARD = (
    "--prompt-selection informative favours the problems that are solved only sometimes, so the training reward is no "
    "measure of progress; go by the held-out accuracy"
)


def has_biased_reward(metrics: dict[str, Any]) -> bool:
    """True for the record of a step with problems that were selected by their history."""
    return bool(metrics.get("reward/biased_share"))


def is_evaluation(metrics: dict[str, Any]) -> bool:
    """True for the record of an evaluation, and False for that of a step."""
    return "eval/accuracy" in metrics or "eval/loss" in metrics


def is_supervised(metrics: dict[str, Any]) -> bool:
    """True for the record of a step of SFT."""
    return "data/demonstrations" in metrics


def progress_line(metrics: dict[str, Any], total_steps: int) -> str:
    step = f"step {metrics['step']:>{len(str(total_steps))}}/{total_steps}"
    if "eval/accuracy" in metrics:
        accuracy = f"{metrics['eval/accuracy']:.3f}{_parts(metrics, 'eval')}"
        return f"{step}  accuracy {accuracy} on {metrics['eval/prompts']} held-out prompts"
    if "eval/loss" in metrics:
        loss = shown(metrics["eval/loss"], ".4f")
        return f"{step}  loss {loss} on {metrics['eval/prompts']} held-out demonstrations"
    if is_supervised(metrics):
        parts = [
            step,
            f"loss {shown(metrics['policy/loss'], '.4f')}",
            f"{metrics['train/tokens']} tokens trained",
            f"{metrics['time/step']:.1f} s",
            f"{metrics['data/too_long']} too long" if metrics["data/too_long"] else "",
            f"{metrics['queue/dropped']} rows refused so far" if metrics["queue/dropped"] else "",
            SKIPPED.get(metrics["train/skipped"], ""),
        ]
        return "  ".join(filter(None, parts))
    parts = [
        step,
        f"reward {shown(metrics['reward/mean'], '.3f')}{_parts(metrics, 'reward')}",
        "(of selected prompts)" if has_biased_reward(metrics) else "",
        _critic(metrics) if "value/loss" in metrics else "",
        f"teacher KL {metrics['distill/kl']:z.4f}" if metrics.get("distill/kl") is not None else "",
        f"gap {shown(metrics['policy/logprob_gap_max'], '.1e'):<7}",
        f"version {metrics['weight_version']}",
        f"staleness {shown(metrics['staleness/max'], 'd')}",
        f"{metrics['time/step']:.1f} s",
        f"{metrics['queue/dropped']} groups dropped so far" if metrics["queue/dropped"] else "",
        f"a grader failed on {share:.0%}" if (share := metrics.get("reward/error_share") or 0) else "",
        f"{failed:.0%} of the episodes failed" if (failed := metrics.get("episode/failed_share", 0)) > share else "",
        SKIPPED.get(metrics["train/skipped"], ""),
    ]
    return "  ".join(filter(None, parts))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"


def _critic(metrics: dict[str, Any]) -> str:
    loss, explained = shown(metrics["value/loss"], ".3f"), shown(metrics["value/explained_variance"], ".2f")
    return f"value loss {loss} (explains {explained}{'; the policy waits' * (metrics['train/lr'] == 0)})"


def _parts(metrics: dict[str, Any], kind: str) -> str:
    parts = [f"{key.split('/', 2)[2]} {value:.3f}" for key, value in metrics.items() if key.startswith(f"{kind}/part/")]
    return f" ({printable(', '.join(parts))})" if len(parts) > 1 else ""


def shown(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
