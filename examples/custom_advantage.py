"""Advantages of one's own: grpo-run --model MODEL --advantage examples/custom_advantage.py:by_rank"""

from grpo_trainer.loop import Episode


def by_rank(rewards: list[float]) -> list[float]:
    """The share of the group that an episode beats, less the share that beats it. An outlier counts like any win."""
    return [sum((own > other) - (own < other) for other in rewards) / len(rewards) for own in rewards]


def shorter_wins_ties(episodes: list[Episode]) -> list[float]:
    """Rank by reward, and among equal rewards by brevity."""
    merits = [(episode.reward, -episode.trained_tokens) for episode in episodes]
    return [sum((own > other) - (own < other) for other in merits) / len(merits) for own in merits]
