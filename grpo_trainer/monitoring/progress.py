"""One readable line for a line of metrics.jsonl."""

from typing import Any

_SKIPPED = {"tied": "skipped: every group is tied", "not_finite": "skipped: the gradient is not finite"}


def progress_line(metrics: dict[str, Any], total_steps: int) -> str:
    step = f"step {metrics['step']:>{len(str(total_steps))}}/{total_steps}"
    if "eval/accuracy" in metrics:
        return f"{step}  accuracy {metrics['eval/accuracy']:.3f} on {metrics['eval/prompts']} held-out prompts"
    gap = metrics["policy/logprob_gap_max"]
    parts = [
        step,
        f"reward {metrics['reward/mean']:.3f}",
        f"gap {'-' if gap is None else format(gap, '.1e'):<7}",
        f"version {metrics['weight_version']}",
        f"staleness {metrics['staleness/max']}",
        f"{metrics['time/step']:.1f} s",
        _SKIPPED.get(metrics["train/skipped"], ""),
    ]
    return "  ".join(parts).rstrip()
