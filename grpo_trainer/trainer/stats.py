"""What one forward and backward pass over a step's samples has measured."""

from dataclasses import dataclass, field


@dataclass
class PassStats:
    """Sums over the tokens, and then what the learner made of the gradient."""

    tokens: int = 0
    """All of the step's trained tokens."""
    scored_tokens: int = 0
    """Those that had a forward pass."""
    loss_tokens: int = 0
    """Those that had a backward pass too."""
    loss: float = 0.0
    entropy_tokens: float = 0.0
    """The scored ones, and those of tied groups that they stand for."""
    entropy_sum: float = 0.0
    metric_sums: dict[str, float] = field(default_factory=dict)
    """Of the loss's own metrics."""
    tokens_without_logprob: int = 0
    gap_tokens: int = 0
    """The gap is between the sampler's log-probs and the trainer's, and is measured only on-policy."""
    gap_sum: float = 0.0
    gap_max: float = 0.0

    grad_norm: float = 0.0
    idle: str | None = None
    """The loss's reason why these samples teach nothing, if it has one."""
    skipped: str | None = None
    """Why the optimizer will make no step: `tied`, `agrees`, `empty` or `not_finite`."""
    critic_metrics: dict[str, float | None] = field(default_factory=dict)
    lr: float = 0.0
    loss_scale: float | None = None
    seconds: float = 0.0
    """With those of the annotation before it."""
    overlapped_seconds: float | None = None
    """Those of `seconds` that were spent on groups that came ahead of their batch."""
    optimizer_seconds: float = 0.0

    def add(self, other: "PassStats") -> None:
        """Add the sums of another micro-batch, or of another rank."""
        for name in (
            "scored_tokens",
            "loss_tokens",
            "loss",
            "entropy_tokens",
            "entropy_sum",
            "tokens_without_logprob",
            "gap_tokens",
            "gap_sum",
        ):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name, total in other.metric_sums.items():
            self.metric_sums[name] = self.metric_sums.get(name, 0.0) + total
        self.gap_max = max(self.gap_max, other.gap_max)

    @property
    def loss_metrics(self) -> dict[str, float]:
        """The means of the loss's own metrics."""
        sums = self.metric_sums.items()
        return {name: total / (self.tokens if name.endswith("_share") else self.loss_tokens) for name, total in sums}
