"""From one micro-batch's forward pass to what a loss sees of it, and to its figures."""

import numpy as np
import torch
from torch import Tensor

from grpo_trainer.algorithms.algorithm import Loss, Tokens
from grpo_trainer.errors import UserError
from grpo_trainer.model.logprobs import Scorer
from grpo_trainer.model.packing import Pack
from grpo_trainer.trainer.stats import PassStats
from grpo_trainer.wire.episodes import Floats, Sample
from grpo_trainer.wire.weights import WeightVersion


def logprobs_of(scorer: Scorer, pack: Pack) -> Tensor:
    """The log-probs of the pack's trained tokens, where no backward pass follows."""
    with scorer.scoring(pack) as (logprobs, _):
        return logprobs


def split_by_sample(pack: Pack, values: Tensor) -> dict[Sample, Floats]:
    """From a value for each of the pack's trained tokens, to an array for each sample."""
    ends = np.cumsum([len(sample.positions) for sample in pack.samples])
    return dict(zip(pack.samples, np.split(np.array(values.tolist()), ends[:-1]), strict=True))


def apply_loss(loss: Loss, tokens: Tokens) -> tuple[Tensor, dict[str, float]]:
    """A micro-batch's loss, and the sum of each metric over its tokens. A lone number stands for every token."""
    match loss(tokens):
        case Tensor(ndim=0) as value, dict(metrics):
            tensors = {name: torch.as_tensor(values).detach() for name, values in metrics.items()}
            if all(values.shape in ((), tokens.logprobs.shape) for values in tensors.values()):
                return value, {name: float(values.expand_as(tokens.logprobs).sum()) for name, values in tensors.items()}
    raise UserError(
        f"{type(loss).__name__} returned the wrong shapes",
        "return the loss as one number in a tensor, and a dict of metrics with a value for each token",
        code="loss_invalid",
    )


def common_arrays(samples: list[Sample]) -> set[str]:
    """The arrays that the loss may use. They are the whole step's, so they do not depend on the micro-batches."""
    everywhere = set.intersection(*(set(sample.arrays) for sample in samples)) if samples else set()
    return everywhere | {"old_logprobs", "sampler_logprobs"}


def tokens_of(pack: Pack, logprobs: Tensor, entropy: Tensor, own: dict[Sample, Floats], names: set[str]) -> Tokens:
    """What the loss sees: the pass's results, and the samples' arrays of these names."""
    by_sample = [
        {"old_logprobs": own[sample], "sampler_logprobs": np.full(len(sample.positions), np.nan)} | sample.arrays
        for sample in pack.samples
    ]
    arrays = {
        name: logprobs.detach().new_tensor(np.concatenate([arrays[name] for arrays in by_sample])) for name in names
    }
    return Tokens([len(sample.positions) for sample in pack.samples], logprobs, entropy, arrays)


def measure(pack: Pack, tokens: Tokens, version: WeightVersion | None, stands_for: float) -> PassStats:
    """The entropy, in which a token `stands_for` so many; and for samples of this version of the weights, the gap."""
    sampled = tokens.arrays["sampler_logprobs"]
    unknown = sampled.isnan()
    on_policy = unknown.new_tensor(
        pack.repeated([version is not None and each.version == version for each in pack.samples])
    )
    gaps = (tokens.logprobs.detach() - sampled)[on_policy & ~unknown].abs()
    return PassStats(
        scored_tokens=len(sampled),
        entropy_tokens=stands_for * len(sampled),
        entropy_sum=stands_for * float(tokens.entropy.detach().sum()),
        tokens_without_logprob=int(unknown.sum()),
        gap_tokens=len(gaps),
        gap_sum=float(gaps.sum()),
        gap_max=float(gaps.max()) if len(gaps) else 0.0,
    )
