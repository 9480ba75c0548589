"""The forward and backward passes over one batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from grpo_trainer.ranks import team
from grpo_trainer.trainer.logprobs import Scorer
from grpo_trainer.trainer.loss import Loss, Tokens
from grpo_trainer.trainer.objective import kl_estimate
from grpo_trainer.trainer.packing import Pack, share_of
from grpo_trainer.trainer.samples import Sample
from grpo_trainer.wire.weights import WeightVersion

Reference = Callable[[Pack], Tensor]
"""The reference model's log-probs of a pack's trained tokens."""


@dataclass
class PassStats:
    tokens: int
    scored_tokens: int = 0
    loss: float = 0.0
    entropy_sum: float = 0.0
    kl_sum: float | None = None
    clipped_tokens: int = 0
    tokens_without_logprob: int = 0
    gap_tokens: int = 0
    gap_sum: float = 0.0
    gap_max: float = 0.0

    def add_gaps(self, gaps: Tensor) -> None:
        if len(gaps):
            self.gap_tokens += len(gaps)
            self.gap_sum += float(gaps.sum())
            self.gap_max = max(self.gap_max, float(gaps.max()))

    def merged(self, other: "PassStats") -> "PassStats":
        """With another rank's."""
        pairs = {name: (own, getattr(other, name)) for name, own in vars(self).items()}
        sums = {name: None if pair == (None, None) else sum(filter(None, pair)) for name, pair in pairs.items()}
        return replace(self, **sums | {"tokens": self.tokens, "gap_max": max(self.gap_max, other.gap_max)})  # type: ignore[arg-type]


_FILLER = Sample([0, 0], 1.0, None, 1, [1], [0.0], [0.0])


@dataclass
class _MicroBatch:
    pack: Pack
    teaches: bool
    reference_logprobs: Tensor | None = None


class Batch:
    def __init__(
        self,
        samples: list[Sample],
        policy: Scorer,
        loss: Loss,
        max_tokens: int,
        version: WeightVersion | None,
        reference: Reference | None = None,
    ) -> None:
        """`version` names the policy's weights, if they are published."""
        self._policy, self._loss, self._reference = policy, loss, reference
        self._weights = dict(zip(samples, loss.token_weights(samples), strict=True))
        self._on_policy = {each for each in samples if version is not None and each.version == version}
        # A sample without an advantage adds no gradient, but on-policy it still shows the gap.
        self._teaching = [each for each in samples if loss.learns_from(each)]
        self._watched = [each for each in samples if not loss.learns_from(each) and each in self._on_policy]
        self._first_logprobs: dict[Sample, Tensor] = {}
        """The trainer's own, from the first pass that was finished."""
        self.cut(max_tokens)

    def cut(self, max_tokens: int) -> None:
        """Divide the batch into micro-batches, or divide it anew."""
        self._parts = [_MicroBatch(each, True) for each in self._own_packs(self._teaching, max_tokens)]
        self._parts += [_MicroBatch(each, False) for each in self._own_packs(self._watched, max_tokens)]

    @property
    def widest_pack(self) -> int:
        """The tokens of the largest micro-batch that could be cut further, or 0 if each holds one sample."""
        return max((len(each.pack.tokens) for each in self._parts if len(each.pack.samples) > 1), default=0)

    def _own_packs(self, samples: list[Sample], max_tokens: int) -> list[Pack]:
        """Every pass gathers each layer from all ranks, so a rank with fewer packs makes up the number."""
        packs = self._policy.split(share_of(samples, team.current.rank, team.current.size), max_tokens)
        return packs + self._policy.split([_FILLER], max_tokens) * (max(team.collect(len(packs))) - len(packs))

    def accumulate_gradients(self, loss_scale: float = 1.0) -> PassStats:
        """Add the gradient of the loss to the model's. The weights are the whole step's, so the cuts do not matter."""
        stats = PassStats(tokens=sum(len(sample.positions) for sample in self._weights))
        scoring = partial(self._policy.scoring, entropy_gradient=bool(self._loss.options.entropy_coef))
        first_logprobs = dict(self._first_logprobs)
        for part in self._parts:
            if self._reference and part.teaches and part.reference_logprobs is None:
                part.reference_logprobs = self._reference(part.pack)
            with torch.set_grad_enabled(part.teaches), scoring(part.pack) as (logprobs, entropy):
                if part.pack.samples == [_FILLER]:
                    if part.teaches:
                        (logprobs.sum() * 0).backward()
                    continue
                tokens = self._observe(part, logprobs, entropy, first_logprobs, stats)
                if part.teaches:
                    losses, clipped = self._loss.per_token(tokens)
                    weights = part.pack.repeated([self._weights[sample] for sample in part.pack.samples])
                    loss = (losses * losses.new_tensor(weights)).sum()
                    (loss * loss_scale).backward()
                    stats.loss += loss.item()
                    stats.clipped_tokens += int(clipped.sum())
        self._first_logprobs = first_logprobs
        return reduce(PassStats.merged, team.collect(stats))

    def _observe(
        self, part: _MicroBatch, logprobs: Tensor, entropy: Tensor, firsts: dict[Sample, Tensor], stats: PassStats
    ) -> Tokens:
        samples, now = part.pack.samples, logprobs.detach()
        lengths = [len(sample.positions) for sample in samples]
        first = torch.cat([firsts.setdefault(*each) for each in zip(samples, now.split(lengths), strict=True)])
        sent = now.new_tensor(np.concatenate([sample.sampler_logprobs for sample in samples]))
        unknown = sent.isnan()
        on_policy = unknown.new_tensor(part.pack.repeated([sample in self._on_policy for sample in samples]))
        stats.add_gaps((first - sent)[on_policy & ~unknown].abs())
        stats.tokens_without_logprob += int(unknown.sum())
        stats.scored_tokens += len(now)
        stats.entropy_sum += float(entropy.detach().sum())
        reference = None if part.reference_logprobs is None else part.reference_logprobs.to(now.device)
        if reference is not None:
            stats.kl_sum = (stats.kl_sum or 0.0) + float(kl_estimate(now, reference).sum())
        advantages = now.new_tensor(np.concatenate([sample.advantages for sample in samples]))
        return Tokens(lengths, logprobs, entropy, advantages, first, torch.where(unknown, first, sent), reference)
