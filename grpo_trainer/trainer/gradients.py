"""The forward and backward passes of one step."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.trainer.logprobs import token_logprobs
from grpo_trainer.trainer.objective import clipped_loss
from grpo_trainer.trainer.samples import Sample, micro_batches
from grpo_trainer.wire.weights import WeightVersion


@dataclass
class PassStats:
    tokens: int
    loss: float = 0.0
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


def accumulate_gradients(
    model: PreTrainedModel, samples: list[Sample], max_tokens: int, clip_eps: float, version: WeightVersion | None
) -> PassStats:
    """Add the gradient of the step's loss to the model's. `version` names the model's weights, if they are published.

    The loss is a mean over all trained tokens of the step, however they fall into micro-batches.
    """
    stats = PassStats(tokens=sum(len(sample.positions) for sample in samples))

    def on_policy(sample: Sample) -> bool:
        return version is not None and sample.version == version

    # A sample without an advantage adds no gradient, but on-policy it still shows the gap.
    teaching = [sample for sample in samples if sample.teaches]
    watched = [sample for sample in samples if not sample.teaches and on_policy(sample)]
    for batch in micro_batches(teaching, max_tokens) + micro_batches(watched, max_tokens):
        with torch.set_grad_enabled(batch[0].teaches):
            logprobs = token_logprobs(model, batch)
        sent = logprobs.new_tensor([value for sample in batch for value in sample.sampler_logprobs])
        unknown = sent.isnan()
        stats.tokens_without_logprob += int(unknown.sum())
        comparable = unknown.new_tensor([on_policy(sample) for sample in batch for _ in sample.positions]) & ~unknown
        stats.add_gaps((logprobs.detach() - sent)[comparable].abs())
        if batch[0].teaches:
            advantages = logprobs.new_tensor([value for sample in batch for value in sample.advantages])
            losses, clipped = clipped_loss(
                logprobs, torch.where(unknown, logprobs.detach(), sent), advantages, clip_eps
            )
            loss = losses.sum() / stats.tokens
            loss.backward()
            stats.loss += loss.item()
            stats.clipped_tokens += int(clipped.sum())
    return stats
