"""The figures of metrics.jsonl. docs/run-directory.md says what each means."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from grpo_trainer.bridge.interface import SyncReport
from grpo_trainer.monitoring.run_dir import Metrics
from grpo_trainer.trainer.gradients import PassStats
from grpo_trainer.wire.rollouts import EvaluationResult, Group
from grpo_trainer.wire.weights import WeightVersion


def rollout_metrics(groups: list[Group], version: WeightVersion) -> Metrics:
    """Replayed groups say nothing of the current policy, so they count only in their own share."""
    fresh = [group for group in groups if not group.replayed]
    ages = [version.number - group.weight_version.number for group in fresh if group.weight_version]
    lengths = [group.trained_length(row) for group in fresh for row in range(len(group.tokens))]
    by_source: dict[str, list[float]] = defaultdict(list)
    for group in fresh:
        if group.env_name:
            by_source[f"reward/env/{group.env_name}"] += group.scores
        for name, scores in (group.reward_parts or {}).items():
            by_source[f"reward/part/{name}"] += scores
    draws = [group.draws for group in fresh if group.draws]
    return {
        "reward/mean": _mean([score for group in fresh for score in group.scores]),
        **{key: fmean(scores) for key, scores in by_source.items() if scores},
        "reward/tied_share": _mean([group.tied for group in fresh]),
        "reward/error_share": sum(len(group.grader_errors) for group in fresh) / max(len(lengths), 1),
        "data/too_long": sum(each.too_long for each in draws),
        "data/resampled": sum(len(each.indices) - each.too_long - 1 for each in draws),
        "completion/length_mean": _mean(lengths),
        "completion/length_max": max(lengths, default=None),
        "completion/cut_off_share": cut_off_share(fresh),
        "completion/duplicate_share": _mean(
            [1 - len(set(map(tuple, each.tokens))) / len(each.tokens) for each in fresh]
        ),
        "staleness/max": max(ages, default=None),
        "staleness/estimated_share": _mean([group.version_estimated for group in fresh]),
        "batch/sequences_by_env": Counter(str(group.env_id) for group in fresh for _ in group.tokens),
        "replay/share": _mean([group.replayed for group in groups for _ in group.tokens]),
    }


def cut_off_share(groups: list[Group]) -> float | None:
    return _mean([group.is_cut_off(row) for group in groups for row in range(len(group.finish_reasons or ()))])


def pass_metrics(passes: list[tuple[PassStats, float]], seconds: float) -> Metrics:
    """From each update's pass and gradient norm. The first has seen the weights that the batch found."""
    first, _ = passes[0]
    return {
        "train/tokens": first.tokens,
        "train/tokens_per_second": sum(each.scored_tokens for each, _ in passes) / seconds,
        "train/grad_norm": fmean(norm for _, norm in passes),
        "time/train": seconds,
        "policy/loss": fmean(each.loss for each, _ in passes),
        "policy/clipped_share": fmean(each.clipped_tokens / max(each.tokens, 1) for each, _ in passes),
        "policy/entropy": first.entropy_sum / first.scored_tokens if first.scored_tokens else None,
        "policy/kl": None if first.kl_sum is None else first.kl_sum / first.scored_tokens,
        "policy/logprob_gap_mean": first.gap_sum / first.gap_tokens if first.gap_tokens else None,
        "policy/logprob_gap_max": first.gap_max if first.gap_tokens else None,
    }


def sync_metrics(sync: SyncReport) -> Metrics:
    return {
        "sync/bytes": sync.sent_bytes,
        "sync/probe_gap": sync.probe_gap,
        "time/sync": sync.sync_seconds,
        "time/pause": sync.pause_seconds,
    }


def evaluation_metrics(results: list[EvaluationResult]) -> Metrics:
    shares: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for result in results:
        for key in ("eval/accuracy", *([f"eval/env/{result.env_name}"] if len(results) > 1 else [])):
            shares[key].append((result.correct / result.total, result.total))
        for name, mean in result.part_means.items():
            shares[f"eval/part/{name}"].append((mean, result.total))
    return {key: fmean(*zip(*pairs, strict=True)) for key, pairs in shares.items()} | {
        "eval/prompts": sum(result.total for result in results),
        "eval/grader_errors": sum(result.grader_errors for result in results),
    }


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
