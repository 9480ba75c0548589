"""Cuts one rank's share of the samples into micro-batches, which shrink if they do not fit the memory."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from grpo_trainer.base.devices import release_cached_gpu_memory
from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.distributed.out_of_memory import is_out_of_memory, out_of_memory
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.model.logprobs import Scorer
from grpo_trainer.model.packing import Pack, share_of
from grpo_trainer.trainer.micro_batch import split_by_sample
from grpo_trainer.wire.episodes import Floats, Sample

log = logging.getLogger(__name__)

FILLER = Sample(np.array([0, 0]), np.array([1]))
"""Every pass all-gathers each layer, so a rank with fewer micro-batches makes up the number with this."""

Result = TypeVar("Result")


class Batcher:
    """Each rank has one, for all of its models. Its methods are for use inside an order."""

    def __init__(self, ranks: Ranks, options: TrainingOptions, drop_gradient: Callable[[], None]) -> None:
        self._ranks, self._options, self._drop_gradient = ranks, options, drop_gradient
        self.token_budget = options.token_budget

    def own_packs(self, samples: list[Sample], scorer: Scorer) -> list[Pack]:
        """This rank's micro-batches. Every rank gets as many."""
        packs = scorer.split(share_of(samples, self._ranks.rank, self._ranks.size), self.token_budget)
        most = max(self._ranks.all_gather(len(packs)))
        return packs + scorer.split([FILLER], self.token_budget) * (most - len(packs))

    @torch.no_grad()
    def score(self, of_pack: Callable[[Pack], Tensor], samples: list[Sample], scorer: Scorer) -> dict[int, Floats]:
        """A value for each trained token of this rank's share of the samples, by the samples' indices."""
        parts = self.within_memory(
            lambda: [split_by_sample(pack, of_pack(pack)) for pack in self.own_packs(samples, scorer)], samples, scorer
        )
        found = {sample: array for part in parts for sample, array in part.items()}
        return {index: found[sample] for index, sample in enumerate(samples) if sample in found}

    def within_memory(self, passes: Callable[[], Result], samples: list[Sample], scorer: Scorer) -> Result:
        """Run the passes. Out of memory, start again with micro-batches of half the size, which changes no result."""
        while True:
            try:
                return passes()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only outside the handler are the failed pass's tensors free, as its traceback holds them.
            self._drop_gradient()
            gc.collect()
            release_cached_gpu_memory()
            if self._ranks.size > 1:  # The other ranks are inside a collective, and cannot start again.
                where = f"on rank {self._ranks.rank}, with --micro-batch-tokens {self.token_budget}"
                raise out_of_memory(where, self._options)
            if self.token_budget == 0:
                raise out_of_memory("on a single sequence", self._options)
            packs = [pack for pack in scorer.split(samples, self.token_budget) if len(pack.samples) > 1]
            self.token_budget = max(map(scorer.packer.size, packs), default=0) // 2
            size = f"up to {self.token_budget} tokens" if self.token_budget else "one sequence"
            log.warning("out of memory; computing the step again, and going on with micro-batches of %s", size)


def in_order(by_rank: list[dict[int, Floats]]) -> list[Floats]:
    """Each sample's array, from what `Batcher.score` has returned on each rank."""
    found = {index: array for own in by_rank for index, array in own.items()}
    return [found[index] for index in range(len(found))]
