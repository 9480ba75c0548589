"""The trainer's log-probs, from the model's own forward pass."""

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from grpo_trainer.architectures import keeps_plain_cache
from grpo_trainer.trainer.samples import Sample


def token_logprobs(model: PreTrainedModel, batch: list[Sample]) -> Tensor:
    """The log-prob of each trained token, at the temperature that it was sampled at, in order."""
    width = max(len(sample.tokens) for sample in batch)
    # Under causal attention no token sees the padding to its right, so no mask is needed.
    ids = torch.tensor([sample.tokens + [0] * (width - len(sample.tokens)) for sample in batch], device=model.device)
    rows = ids.new_tensor([row for row, sample in enumerate(batch) for _ in sample.positions])
    positions = ids.new_tensor([position for sample in batch for position in sample.positions])
    first = min(sample.positions[0] for sample in batch)

    logits = _last_logits(model, ids[:, :-1], count=width - first)
    predicting = logits[rows, positions - width].float()  # Counted from the end, as the first columns were not kept.
    temperatures = predicting.new_tensor([sample.temperature for sample in batch])[rows, None]
    return -torch.nn.functional.cross_entropy(predicting / temperatures, ids[rows, positions], reduction="none")


def _last_logits(model: PreTrainedModel, ids: Tensor, count: int) -> Tensor:
    """Logits for the last `count` columns. What all rows begin with, such as a system prompt, is computed once."""
    shared = int((ids[:, :-count] == ids[:1, :-count]).all(dim=0).cumprod(dim=0).sum())
    if len(ids) == 1 or shared == 0 or not keeps_plain_cache(model):
        return model(ids, use_cache=False, logits_to_keep=count).logits
    cache = DynamicCache()  # It holds the graph too, so the gradient flows back through the shared tokens.
    model(ids[:1, :shared], past_key_values=cache, use_cache=True, logits_to_keep=1)
    cache.batch_repeat_interleave(len(ids))
    return model(ids[:, shared:], past_key_values=cache, use_cache=True, logits_to_keep=count).logits
