"""The ways to compute several samples in one pass. The scorer takes the first that is exact for its model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
from transformers import PreTrainedModel

from grpo_trainer.model.capabilities import capabilities_of
from grpo_trainer.model.packing import Pack, inputs_of, packed_attention, packs_of
from grpo_trainer.model.recurrence import by_sample, padded, recurrent_layers, similar_lengths
from grpo_trainer.wire.episodes import Ints, Sample

ENOUGH_TOKENS_ON_A_CPU = 1024
"""Its matrix products are at full speed by then, so a longer row only takes more memory."""


class Packer(ABC):
    """Cuts samples into micro-batches, and lays each one out for a model's forward pass."""

    name: str

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def objection(self) -> str | None:
        """Why it cannot be exact for this model, in a way that a trial on a few short samples could miss."""
        return None if capabilities_of(self._model).batches else "its attention depends on the length of the pass"

    @abstractmethod
    def split(self, samples: list[Sample], max_tokens: int) -> list[Pack]:
        """Cut samples into packs. Each has a `size` within the budget, or else holds one sample."""

    @abstractmethod
    def size(self, pack: Pack) -> int:
        """How many tokens the pack counts as, for its memory."""

    @abstractmethod
    def lay_out(self, pack: Pack) -> tuple[dict[str, Ints], Ints]:
        """The model's inputs; and for each trained token, where the one before it lies in the flattened output."""

    @abstractmethod
    def places(self, pack: Pack) -> list[Ints]:
        """For each sample, where its tokens lie in the flattened input."""

    def applied(self, pack: Pack) -> AbstractContextManager[None]:
        """Have the model keep the pack's samples apart. Stay inside for the backward pass."""
        return nullcontext()


class TreePacker(Packer):
    """One row without padding, in which a common prompt is there once. Recurrent layers get each sample apart."""

    name = "packing in a tree"

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self._recurrent = recurrent_layers(model)

    def objection(self) -> str | None:
        known = self._recurrent or capabilities_of(self._model).plain_cache
        return super().objection() or (None if known else "its tokens meet in layers of an unknown kind")

    def split(self, samples: list[Sample], max_tokens: int) -> list[Pack]:
        enough = ENOUGH_TOKENS_ON_A_CPU if self._model.device.type == "cpu" else math.inf
        return packs_of(samples, max_tokens, counts_shared=bool(self._recurrent), enough_tokens=enough)

    def size(self, pack: Pack) -> int:
        return len(pack.tokens) + (sum(pack.shared) if self._recurrent else 0)

    def lay_out(self, pack: Pack) -> tuple[dict[str, Ints], Ints]:
        ids = pack.tokens[None]
        ones = np.ones_like(ids)  # This mask stops transformers' own guess at the packing.
        return {"input_ids": ids, "position_ids": pack.positions[None], "attention_mask": ones}, pack.predictors

    def places(self, pack: Pack) -> list[Ints]:
        return list(pack.paths())

    @contextmanager
    def applied(self, pack: Pack) -> Iterator[None]:
        with packed_attention(self._model, pack), by_sample(self._recurrent, pack, self._model.device):
            yield


class PaddedPacker(Packer):
    """A row for each sample. The padding is on the right, where a causal model never looks, so it needs no mask."""

    name = "a padded batch"

    def split(self, samples: list[Sample], max_tokens: int) -> list[Pack]:
        batches = similar_lengths([len(inputs_of(sample)) for sample in samples], max_tokens)
        return [Pack([samples[index] for index in batch], [0] * len(batch)) for batch in batches]

    def size(self, pack: Pack) -> int:
        return len(pack.samples) * max(len(inputs_of(sample)) for sample in pack.samples)

    def lay_out(self, pack: Pack) -> tuple[dict[str, Ints], Ints]:
        ids = padded([inputs_of(sample) for sample in pack.samples])
        predictors = [row * ids.shape[1] + sample.positions - 1 for row, sample in enumerate(pack.samples)]
        return {"input_ids": ids}, np.concatenate(predictors)

    def places(self, pack: Pack) -> list[Ints]:
        width = self.size(pack) // len(pack.samples)
        return [row * width + np.arange(len(inputs_of(sample))) for row, sample in enumerate(pack.samples)]
