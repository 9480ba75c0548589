"""The figures of metrics.jsonl. docs/run-directory.md says what each means."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from grpo_trainer.bridge.trainer.bridge import SyncReport
from grpo_trainer.runs.directory import Metrics
from grpo_trainer.trainer.stats import PassStats
from grpo_trainer.wire.episodes import Episode, Floats, Group, Sample
from grpo_trainer.wire.problems import DataIndices
from grpo_trainer.wire.rollouts import EvaluationResult
from grpo_trainer.wire.weights import WeightVersion


def rollout_metrics(groups: list[Group], version: WeightVersion) -> Metrics:
    """What a step's episodes were like. Replayed groups say nothing of the policy, and count only in their share."""
    fresh = [group for group in groups if not group.replayed]
    episodes = [episode for group in fresh for episode in group.episodes]
    lengths = [episode.trained_tokens for episode in episodes]
    sampled = [group for group in fresh if not group.is_demonstration]
    by_source: dict[str, list[float]] = defaultdict(list)
    for group in fresh:
        if group.env_name:
            by_source[f"reward/env/{group.env_name}"] += [each.reward for each in group.episodes if each.scored]
        for name, values in group.logged_metrics.items():
            by_source[f"reward/logged/{name}"] += values
    for episode in episodes:
        for name, score in episode.reward_parts.items():
            by_source[f"reward/part/{name}"].append(score)
    used = [group.data_indices for group in fresh if group.data_indices]
    forks = Counter(cause for episode in episodes for cause in episode.forks)
    return {
        "reward/mean": _mean([episode.reward for episode in episodes if episode.scored]),
        **{key: fmean(values) for key, values in by_source.items() if values},
        "reward/tied_share": _tied_share(sampled),
        "reward/error_share": _mean([episode.grader_error is not None for episode in episodes]) or 0.0,
        **({"data/demonstrations": len(fresh)} if fresh and not sampled else {}),
        "data/too_long": sum(each.too_long for each in used),
        "data/resampled": sum(len(each.indices) - each.too_long - each.passed_over - 1 for each in used),
        **_selection_metrics(used, len(fresh)),
        "episode/failed_share": _mean([episode.has_failed for episode in episodes]) or 0.0,
        "episode/samples_mean": _mean([len(episode.samples) for episode in episodes]),
        "episode/turns_mean": _mean([episode.turns for episode in episodes]),
        **{f"episode/fork/{cause}": count / len(episodes) for cause, count in forks.items()},
        "completion/length_mean": _mean(lengths),
        "completion/length_max": max(lengths, default=None),
        "completion/cut_off_share": _mean([episode.is_cut_off for episode in episodes if episode.finish_reason]),
        "completion/duplicate_share": _mean([_duplicate_share(group) for group in sampled]),
        "staleness/max": max((version.number - group.version.number for group in fresh if group.version), default=None),
        "staleness/estimated_share": _mean([group.version_estimated for group in fresh]),
        "batch/sequences_by_env": Counter(str(group.env_id) for group in fresh for _ in group.episodes),
        "replay/share": _mean([group.replayed for group in groups for _ in group.episodes]),
    }


def _tied_share(groups: list[Group]) -> float | None:
    """Alone, an episode would always be tied, so a step's groups of one count as one group."""
    lone = Group([group.episodes[0] for group in groups if len(group.episodes) == 1])
    return _mean([group.tied for group in (lone, *groups) if len(group.episodes) > 1])


def _selection_metrics(used: list[DataIndices], groups: int) -> Metrics:
    if not (selected := [each for each in used if each.outcomes]):
        return {}
    return {
        "data/passed_over": sum(each.passed_over for each in selected),
        "reward/biased_share": len(selected) / groups,
    }


def _duplicate_share(group: Group) -> float:
    distinct = {tuple(sample.tokens.tobytes() for sample in episode.samples) for episode in group.episodes}
    return 1 - len(distinct) / len(group.episodes)


def pass_metrics(passes: Sequence[PassStats]) -> Metrics:
    """What the learner measured, over a step's updates. The first pass has seen the weights that the batch found."""
    first, last = passes[0], passes[-1]
    seconds = sum(stats.seconds + stats.optimizer_seconds for stats in passes)
    own = {name: fmean(stats.loss_metrics.get(name, 0.0) for stats in passes) for name in first.loss_metrics}
    critic = {name: [stats.critic_metrics[name] for stats in passes] for name in first.critic_metrics}
    return {
        "train/tokens": first.tokens,
        "train/tokens_per_second": sum(stats.scored_tokens for stats in passes) / seconds,
        "train/grad_norm": fmean(stats.grad_norm for stats in passes),
        "train/lr": first.lr,
        "train/skipped": first.skipped,
        **({"train/loss_scale": last.loss_scale} if last.loss_scale else {}),
        "time/train": seconds,
        **({"time/overlapped": first.overlapped_seconds} if first.overlapped_seconds else {}),
        "time/optimizer": sum(stats.optimizer_seconds for stats in passes),
        "policy/loss": fmean(stats.loss for stats in passes),
        "policy/clipped_share": 0.0,
        **own,
        "policy/kl": first.loss_metrics.get("policy/kl"),
        "policy/entropy": first.entropy_sum / first.entropy_tokens if first.entropy_tokens else None,
        "policy/logprob_gap_mean": first.gap_sum / first.gap_tokens if first.gap_tokens else None,
        "policy/logprob_gap_max": first.gap_max if first.gap_tokens else None,
        **{name: _mean([each for each in values if each is not None]) for name, values in critic.items()},
    }


def sync_metrics(sync: SyncReport) -> Metrics:
    """What the step's publish took."""
    return {
        "sync/bytes": sync.sent_bytes,
        "sync/probe_gap": sync.probe_gap,
        "time/sync": sync.sync_seconds,
        "time/pause": sync.pause_seconds,
    }


def evaluation_metrics(results: list[EvaluationResult]) -> Metrics:
    """The held-out accuracy of all environments together, and of each."""
    shares: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for result in results:
        for key in ("eval/accuracy", *([f"eval/env/{result.env_name}"] if len(results) > 1 else [])):
            shares[key].append((result.correct / result.total, result.total))
        for name, mean in result.part_means.items():
            shares[f"eval/part/{name}"].append((mean, result.total))
    return {key: fmean(*zip(*pairs, strict=True)) for key, pairs in shares.items()} | {
        "eval/prompts": sum(result.total for result in results),
        "eval/grader_errors": sum(result.grader_errors for result in results),
        "eval/failed": sum(result.failed for result in results),
    }


def held_out_loss(episodes: list[Episode], logprobs: Callable[[list[Sample]], list[Floats]]) -> Metrics:
    """The mean loss of the trained tokens of SFT's held-out demonstrations. It is empty if there are none."""
    if not episodes:
        return {}
    found = np.concatenate(logprobs([sample for episode in episodes for sample in episode.samples]))
    return {"eval/loss": -float(found.mean()), "eval/prompts": len(episodes)}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
