"""The running sequences, and their rows in the KV cache. Sequences share a row while their tokens are equal."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.engines.embedded.cache import Buffers, Window, next_logits
from grpo_trainer.engines.embedded.graphs import graphs_for
from grpo_trainer.engines.embedded.model import adapted
from grpo_trainer.engines.embedded.sequence import Sequence
from grpo_trainer.model.capabilities import capabilities_of

if TYPE_CHECKING:
    from grpo_trainer.model.vision import Vision

MIN_SAVED_TOKENS = 32
"""A forward pass of its own for a common prefix costs about as much as these."""


class Batch:
    """After `admit` or `advance` the cache covers every token of the sequences concerned; they then sample one more."""

    def __init__(self, model: PreTrainedModel, max_cached_tokens: int, vision: "Vision | None" = None) -> None:
        self._model, self._vision = model, vision
        self._buffers = Buffers(max_cached_tokens)
        self._graphs = graphs_for(model, self._buffers)
        self._shares_prefixes = capabilities_of(model).packs
        self._row_of: dict[Sequence, int] = {}

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._row_of)

    def clear(self) -> None:
        self._row_of = {}
        if not self._graphs:  # They are worth keeping, and hold the buffers' addresses.
            self._buffers.release()

    def release(self) -> None:
        """Give an empty batch's memory back. It must be called before the weights move."""
        self._buffers.release()
        if self._graphs:
            self._graphs.forget()

    def admit(self, newcomers: list[Sequence]) -> Tensor:
        """Add sequences, and return their next-token logits. Equal prompts, as in a group, are computed once."""
        if not self._row_of:
            self._buffers.wipe()
        everyone = [*self._row_of, *newcomers]
        self._buffers.make_room(len(everyone), max(each.length for each in everyone))
        keys = {each: each.key for each in newcomers}
        distinct = {keys[each]: each for each in sorted(newcomers, key=lambda each: -each.length)}
        first_row = max(self._row_of.values(), default=-1) + 1
        logits = self._prefill(list(distinct.values()), first_row)
        places = {key: place for place, key in enumerate(distinct)}
        for each in newcomers:
            each.position_shift = distinct[keys[each]].position_shift
        self._row_of |= {each: first_row + places[keys[each]] for each in newcomers}
        return logits[[places[keys[each]] for each in newcomers]]

    def advance(self) -> Tensor:
        """Feed each sequence the token that it sampled last, and return the next-token logits."""
        past = max(each.length for each in self._row_of) - 1
        rows = self._branch(past)
        self._buffers.make_room(len(self._row_of), past)
        self._buffers.end += 1
        logits = None
        if self._graphs and not any(each.adapter or each.position_shift for each in rows):
            logits = self._graphs.decode([each.token_ids[-1] for each in rows], [each.length for each in rows])
        if logits is None:
            positions = self._tensor([[each.length - 1 + each.position_shift] for each in rows])
            logits = self._forward(rows, 0, [each.token_ids[-1:] for each in rows], position_ids=positions)
        return logits.index_select(0, self._tensor(list(self._row_of.values())))

    def drop_finished(self) -> None:
        self._row_of = {each: row for each, row in self._row_of.items() if each.finish_reason is None}
        if not self._row_of:
            self.clear()

    def _branch(self, past: int) -> list[Sequence]:
        """Part sequences that have just come to differ, and fill the rows that were left. Returns one for each row."""
        keys = {each: (row, each.token_ids[-1]) for each, row in self._row_of.items()}
        branches = {key: each for each, key in keys.items()}
        staying = {row: (row, token) for row, token in branches if row < len(branches)}
        free = [row for row in range(len(branches)) if row not in staying]
        moving = dict(zip(free, (key for key in branches if staying.get(key[0]) != key), strict=True))
        if moving:
            start = self._buffers.end - past
            self._buffers.copy(
                self._tensor([row for row, _ in moving.values()]), self._tensor(free), past, start, start
            )
        new_rows = {key: row for row, key in sorted((staying | moving).items())}
        self._row_of = {each: new_rows[key] for each, key in keys.items()}
        return [branches[key] for key in new_rows]

    def _prefill(self, rows: list[Sequence], first_row: int) -> Tensor:
        """The longest comes first. What all begin with is computed in its row, and copied to the others."""
        prompts, end = [each.all_ids for each in rows], self._buffers.end
        if self._vision and any(each.images for each in rows):
            return self._prefill_with_images(self._vision, rows, first_row)
        last = len(prompts[-1]) - 1  # Each row must have a token left to feed.
        common = next((at for at in range(last) if any(each[at] != prompts[0][at] for each in prompts)), last)
        one_adapter = all(each.adapter is rows[0].adapter for each in rows)
        if not (self._shares_prefixes and one_adapter and common * (len(rows) - 1) >= MIN_SAVED_TOKENS):
            common = 0
        width = len(prompts[0]) - common
        if common:
            self._forward(rows[:1], first_row, [prompts[0][:common]], unfed=width)
            source = self._tensor([first_row])
            for place, prompt in enumerate(prompts[1:], 1):
                if (known := len(prompt) - width) > 0:  # A shorter row computes some of the prefix again.
                    self._buffers.copy(source, source + place, known, end - len(prompts[0]), end - len(prompt))
        return self._forward(rows, first_row, [([0] * width + each)[-width:] for each in prompts])

    def _prefill_with_images(self, vision: "Vision", rows: list[Sequence], first_row: int) -> Tensor:
        width, placed = rows[0].length, []
        for row, each in enumerate(rows, 1):
            placed.append((ids := np.array(each.all_ids), each.images, np.arange(-len(ids), 0) + row * width))
            if vision.has_own_positions:
                each.position_shift = int(vision.positions(ids, each.images).max()) + 1 - len(ids)
        with vision.showing(placed, (len(rows), width)) as more:
            return self._forward(rows, first_row, [([0] * width + each.all_ids)[-width:] for each in rows], 0, **more)

    def _forward(
        self, rows: list[Sequence], first_row: int, ids: list[list[int]], unfed: int = 0, **more: Tensor
    ) -> Tensor:
        """`ids` are the rows' last tokens, but for `unfed` others. `more` goes to the model."""
        longest, end = max(each.length for each in rows), self._buffers.end
        columns = slice(end - longest, end - unfed)
        window = Window(self._buffers, slice(first_row, first_row + len(rows)), columns, longest - unfed - len(ids[0]))
        padding = self._tensor([[longest - each.length] for each in rows])
        with adapted([each.adapter for each in rows]):
            return next_logits(self._model, window, self._tensor(ids), padding, **more)

    def _tensor(self, values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._model.device)
