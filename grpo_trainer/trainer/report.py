"""The figures of metrics.jsonl. docs/run-directory.md says what each means."""

from statistics import fmean

from grpo_trainer.bridge.interface import SyncReport
from grpo_trainer.monitoring.run_dir import Metrics
from grpo_trainer.trainer.gradients import PassStats
from grpo_trainer.wire.rollouts import EvaluationResult, Group
from grpo_trainer.wire.weights import WeightVersion


def rollout_metrics(groups: list[Group], version: WeightVersion) -> Metrics:
    return {
        "reward/mean": fmean(score for group in groups for score in group.scores),
        "reward/tied_share": fmean(min(group.scores) == max(group.scores) for group in groups),
        "staleness/max": max(version.number - (group.weight_version or version).number for group in groups),
        "staleness/estimated_share": fmean(group.version_estimated for group in groups),
    }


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
