"""Keys and values in buffers with room to spare, which a forward pass writes in place."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from grpo_trainer.base.devices import release_cached_gpu_memory
from grpo_trainer.model.internals import cache_keyword

SPARE_COLUMNS = 16
_WIDTHS = [steps << shift for shift in range(2, 40) for steps in (4, 5, 6, 7)]
"""The numbers of columns that buffers may have. Each needs CUDA graphs of its own, so there are few."""


def columns_for(tokens: int) -> int:
    """The fewest columns that a row of this many tokens takes."""
    return _WIDTHS[bisect_left(_WIDTHS, tokens + SPARE_COLUMNS)]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Buffers:
    """Each is [row, head, column, channel]. Rows are padded on the left, so that all stop before the column `end`.

    A buffer is a view of flat storage for `capacity` tokens. To trade rows for columns, it is laid out anew in the
    same storage, whose address CUDA graphs hold. The storage moves only to double, until it has `max_tokens`.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self.release()

    def release(self) -> None:
        self.capacity = self.rows = self.columns = self.end = 0
        self._storage: dict[tuple[int, str], Tensor] = {}
        self._tensors: dict[tuple[int, str], Tensor] = {}

    def wipe(self) -> None:
        """No mask would hide a NaN that broken weights had left."""
        self.end = 0
        for storage in self._storage.values():
            storage.zero_()

    def of(self, layer: int, kind: str, like: Tensor) -> Tensor:
        if (layer, kind) not in self._tensors:
            self._lay_out((layer, kind), like)
        return self._tensors[layer, kind]

    def make_room(self, rows: int, past: int) -> None:
        """For `past` columns before `end`, and one more. What has to move gets room in proportion, so seldom does."""
        if rows <= self.rows and past <= self.end < self.columns:
            return
        roomy = max(self.columns, power_of_two(past + max(past // 4, SPARE_COLUMNS)))
        affordable = _WIDTHS[max(bisect_right(_WIDTHS, self._max_tokens // rows) - 1, 0)]
        self.columns = max(min(roomy, affordable), columns_for(past))
        needed = rows * self.columns  # Only a lone sequence is admitted beyond the budget.
        grows = needed > self.capacity
        if grows:
            self.capacity = max(min(power_of_two(needed), self._max_tokens), needed)
        self.rows, kept = self.capacity // self.columns, min(past, self.end)
        for name in list(self._tensors):
            live = self._tensors[name][:rows, :, self.end - kept : self.end].clone()
            if grows:  # Else a GPU would keep the old storage beside the new, and pass its share.
                del self._tensors[name], self._storage[name]
                release_cached_gpu_memory()
            self._lay_out(name, live)[: len(live), :, past - kept : past] = live
        self.end = past

    def _lay_out(self, name: tuple[int, str], like: Tensor) -> Tensor:
        _, heads, _, channels = like.shape
        if name not in self._storage:
            self._storage[name] = like.new_zeros(self.capacity, heads * channels)
        used = self._storage[name][: self.rows * self.columns]
        self._tensors[name] = used.view(self.rows, heads, self.columns, channels)
        return self._tensors[name]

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


def next_logits(model: PreTrainedModel, window: Window, ids: Tensor, padding: Tensor, **more: Tensor) -> Tensor:
    """Feed `ids` [row, token]. `padding` [row, 1] is the number of the window's columns before each row begins."""
    columns = torch.arange(window.columns.stop - window.columns.start, device=ids.device)
    positions = (columns[: ids.shape[1]] + window.offset - padding).clamp(min=0)
    inputs = {
        "attention_mask": (columns >= padding).long(),
        "position_ids": positions,
        cache_keyword(model.__class__): window,
    }
    return model(ids, **inputs | more, use_cache=True, logits_to_keep=1).logits[:, -1]
