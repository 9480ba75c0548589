"""The running sequences and their KV cache. Rows are padded on the left, so all end at the same column."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, PreTrainedModel

from grpo_trainer.serving.embedded.model import adapted
from grpo_trainer.serving.embedded.sequence import Sequence


class Batch:
    """After `admit` or `advance` the cache covers every token of the rows concerned; they then sample one more."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        self.sequences: list[Sequence] = []
        self._cache = DynamicCache()
        self._mask = torch.zeros(0, 0, dtype=torch.long, device=self._model.device)

    def admit(self, newcomers: list[Sequence]) -> Tensor:
        """Add rows, and return their next-token logits. Equal prompts, as in a group, are computed once."""
        keys = [(id(each.adapter), *each.all_ids) for each in newcomers]
        distinct = dict(zip(keys, newcomers, strict=True))
        row_of = {key: row for row, key in enumerate(distinct)}
        rows = self._tensor([row_of[key] for key in keys])
        prompts = [each.all_ids for each in distinct.values()]
        width = max(map(len, prompts))
        ids = self._tensor([[0] * (width - len(each)) + each for each in prompts])
        mask = self._tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
        cache = DynamicCache()  # Made without a config, it keeps whole rows; the mask applies any sliding window.
        logits = self._forward(list(distinct.values()), ids, mask, cache)
        cache.batch_select_indices(rows)

        if self.sequences:
            for layer, running in zip(cache.layers, self._cache.layers, strict=True):
                layer.keys = _stack_rows(running.keys, layer.keys, time_axis=-2)
                layer.values = _stack_rows(running.values, layer.values, time_axis=-2)
        self._cache, self._mask = cache, _stack_rows(self._mask, mask[rows], time_axis=-1)
        self.sequences = self.sequences + newcomers
        return logits[rows]

    def advance(self) -> Tensor:
        """Feed each row the token that it sampled last, and return the next-token logits."""
        self._mask = pad(self._mask, (0, 1), value=1)
        ids = self._tensor([each.token_ids[-1:] for each in self.sequences])
        return self._forward(self.sequences, ids, self._mask, self._cache)

    def drop_finished(self) -> None:
        kept = [row for row, each in enumerate(self.sequences) if each.finish_reason is None]
        if not kept:
            self.clear()
        elif len(kept) < len(self.sequences):
            self.sequences = [self.sequences[row] for row in kept]
            rows = self._tensor(kept)
            start = int(self._mask[rows].argmax(dim=1).min())  # Columns that are now all padding go too.
            self._mask = self._mask[rows, start:]
            for layer in self._cache.layers:
                layer.keys, layer.values = layer.keys[rows, :, start:], layer.values[rows, :, start:]

    def _forward(self, rows: list[Sequence], ids: Tensor, mask: Tensor, cache: DynamicCache) -> Tensor:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        with adapted([each.adapter for each in rows]):
            output = self._model(
                ids,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
            )
        return output.logits[:, -1]

    def _tensor(self, values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._model.device)


def _stack_rows(upper: Tensor, lower: Tensor, time_axis: int) -> Tensor:
    width = max(upper.shape[time_axis], lower.shape[time_axis])
    inner = (0, 0) * (-time_axis - 1)
    return torch.cat([pad(part, (*inner, width - part.shape[time_axis], 0)) for part in (upper, lower)])
