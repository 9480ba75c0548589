"""Keys and values in buffers with room to spare, which a forward pass writes in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from grpo_trainer.models.internals import cache_keyword

SPARE_COLUMNS = 16


class Buffers:
    """Each is [row, head, column, channel]. Rows are padded on the left, so that all stop before the column `end`."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self.release()

    def release(self) -> None:
        self.rows = self.columns = self.end = 0
        self._tensors: dict[tuple[int, str], Tensor] = {}

    def wipe(self) -> None:
        """No mask would hide a NaN that broken weights had left."""
        self.end = 0
        for tensor in self._tensors.values():
            tensor.zero_()

    def of(self, layer: int, kind: str, like: Tensor) -> Tensor:
        if (layer, kind) not in self._tensors:
            self._tensors[layer, kind] = like.new_zeros(self.rows, like.shape[1], self.columns, like.shape[3])
        return self._tensors[layer, kind]

    def make_room(self, rows: int, past: int) -> None:
        """For `past` columns before `end`, and one more. What has to move gets room in proportion, so seldom does."""
        if rows <= self.rows and past <= self.end < self.columns:
            return
        rows, columns = rows + rows // 8, past + max(past // 4, SPARE_COLUMNS)
        if max(rows, self.rows) * max(columns, self.columns) <= self._max_tokens:  # One size then serves all loads.
            rows, columns = max(rows, self.rows), max(columns, self.columns)
        kept = min(past, self.end)
        for name, tensor in self._tensors.items():
            live = tensor[:rows, :, self.end - kept : self.end]
            if (rows, columns) == (self.rows, self.columns):
                live = live.clone()
            else:
                tensor = self._tensors[name] = tensor.new_zeros(rows, tensor.shape[1], columns, tensor.shape[3])
            tensor[: len(live), :, past - kept : past] = live
        self.rows, self.columns, self.end = rows, columns, past

    def copy(self, sources: Tensor, targets: Tensor, width: int, start: int, target_start: int) -> None:
        """`width` columns of each source row. All are read before any is written."""
        for tensor in self._tensors.values():
            read = tensor.narrow(2, start, width).index_select(0, sources)
            tensor.narrow(2, target_start, width).index_copy_(0, targets, read)


@dataclass(eq=False, repr=False)
class Window(Cache):
    """The part of the buffers that one forward pass sees, as the cache that transformers expects."""

    buffers: Buffers
    rows: slice
    columns: slice
    offset: int | Tensor
    """Where in the window the new tokens begin. A CUDA graph needs a tensor, as it would freeze a number."""

    def __post_init__(self) -> None:
        super().__init__(layers=[])

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._write(layer_idx, "keys", keys), self._write(layer_idx, "values", values)

    def get_seq_length(self, layer_idx: int = 0) -> int | Tensor:
        return self.offset

    def get_query_offset(self, layer_idx: int = 0) -> int | Tensor:
        return self.offset

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Rows are kept whole; the model's mask applies any sliding window."""
        return self.columns.stop - self.columns.start, 0

    @property
    def is_compileable(self) -> bool:
        """If so, transformers builds a mask without first looking whether it could do without."""
        return isinstance(self.offset, Tensor)

    def _write(self, layer: int, kind: str, new: Tensor) -> Tensor:
        seen = self.buffers.of(layer, kind, new)[self.rows, :, self.columns]
        if isinstance(self.offset, Tensor):
            return seen.index_copy_(2, self.offset.view(1), new)
        seen[:, :, self.offset :] = new
        return seen


def next_logits(model: torch.nn.Module, window: Window, ids: Tensor, padding: Tensor) -> Tensor:
    """Feed `ids` [row, token]. `padding` [row, 1] is the number of the window's columns before each row begins."""
    columns = torch.arange(window.columns.stop - window.columns.start, device=ids.device)
    positions = (columns[: ids.shape[1]] + window.offset - padding).clamp(min=0)
    inputs = {
        "attention_mask": (columns >= padding).long(),
        "position_ids": positions,
        cache_keyword(type(model)): window,
    }
    return model(ids, **inputs, use_cache=True, logits_to_keep=1).logits[:, -1]
