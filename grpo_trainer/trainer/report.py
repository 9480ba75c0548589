"""The figures of metrics.jsonl. docs/run-directory.md says what each means."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from grpo_trainer.bridge.interface import SyncReport
from grpo_trainer.monitoring.run_dir import Metrics
from grpo_trainer.trainer.gradients import PassStats
from grpo_trainer.wire.rollouts import EvaluationResult, Group
from grpo_trainer.wire.weights import WeightVersion

SUSPICIOUS_MEAN_GAP = 0.1


def rollout_metrics(groups: list[Group], version: WeightVersion) -> Metrics:
    """Replayed groups say nothing of the current policy, so they count only in their own share."""
    fresh = [group for group in groups if not group.replayed]
    ages = [version.number - group.weight_version.number for group in fresh if group.weight_version]
    return {
        "reward/mean": _mean([score for group in fresh for score in group.scores]),
        "reward/tied_share": _mean([group.tied for group in fresh]),
        "staleness/max": max(ages, default=None),
        "staleness/estimated_share": _mean([group.version_estimated for group in fresh]),
        "batch/sequences_by_env": Counter(str(group.env_id) for group in fresh for _ in group.tokens),
        "replay/share": _mean([group.replayed for group in groups for _ in group.tokens]),
    }


def warnings(stats: PassStats) -> set[str]:
    found = set()
    if stats.tokens_without_logprob:
        found.add("some tokens came without the sampler's log-probs, so their ratio is taken as 1 and never clipped")
    if stats.gap_sum > SUSPICIOUS_MEAN_GAP * stats.gap_tokens:
        found.add(
            "the sampler's log-probs are far from the trainer's, which biases the ratio; if an environment samples "
            "at a temperature that it does not report, give grpo-train that --temperature, and avoid top-p and top-k"
        )
    return found


def pass_metrics(stats: PassStats) -> Metrics:
    return {
        "train/tokens": stats.tokens,
        "policy/loss": stats.loss,
        "policy/clipped_share": stats.clipped_tokens / max(stats.tokens, 1),
        "policy/logprob_gap_mean": stats.gap_sum / stats.gap_tokens if stats.gap_tokens else None,
        "policy/logprob_gap_max": stats.gap_max if stats.gap_tokens else None,
    }


def sync_metrics(sync: SyncReport) -> Metrics:
    return {
        "sync/bytes": sync.sent_bytes,
        "sync/probe_gap": sync.probe_gap,
        "time/sync": sync.sync_seconds,
        "time/pause": sync.pause_seconds,
    }


def evaluation_metrics(results: list[EvaluationResult]) -> Metrics:
    total = sum(result.total for result in results)
    return {"eval/accuracy": sum(result.correct for result in results) / total, "eval/prompts": total}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
