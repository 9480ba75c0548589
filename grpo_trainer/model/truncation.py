"""The tokens that a sampler keeps under min-p, top-k and top-p, found again from the trainer's own logits."""

import math

import torch
from torch import Tensor

LOGITS_PER_SORT = 2**22
"""A sort takes several times the memory of its logits."""


@torch.no_grad()
def cut_tokens(logits: Tensor, sampled: Tensor, limits: Tensor) -> Tensor:
    """True for each of the logits [token, vocabulary] that a sampler would cut. `limits` has a `Truncation` a row.

    The sampled token is never cut. The weights may have moved since, and its log-prob must stay finite.
    """
    rows = max(LOGITS_PER_SORT // logits.shape[1], 1)
    return torch.cat(
        [_cut(*part) for part in zip(*(each.split(rows) for each in (logits, sampled, limits)), strict=True)]
    )


def _cut(logits: Tensor, sampled: Tensor, limits: Tensor) -> Tensor:
    """In vLLM's order: min-p, then top-k, then top-p of what is left."""
    min_p, top_k, top_p = limits.split(1, dim=1)
    ranked, order = logits.sort(descending=True)
    last_of_top_k = torch.where(top_k > 0, top_k, math.inf).clamp(max=logits.shape[1]).long() - 1
    cut = ranked < torch.maximum(ranked[:, :1] + min_p.log(), ranked.gather(1, last_of_top_k))
    mass = ranked.masked_fill(cut, -math.inf).softmax(-1).cumsum(-1)
    cut[:, 1:] |= (mass[:, :-1] >= top_p) & (top_p < 1)

    last = order.gather(1, (~cut).sum(-1, keepdim=True) - 1)
    cut, sampled = torch.empty_like(cut).scatter_(1, order, cut), sampled[:, None]
    # 16-bit logits often tie. If top-p ends among equal tokens, the sampled one takes the place of its equal.
    gives_way = cut.gather(1, sampled) & (logits.gather(1, sampled) == logits.gather(1, last))
    return cut.scatter_(1, last, gives_way).scatter_(1, sampled, False)
