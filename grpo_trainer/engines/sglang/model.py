"""One SGLang worker's model, as the bridges need it."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from grpo_trainer.engines.sglang.adapters import WorkerAdapters
from grpo_trainer.engines.sglang.layout import checkpoint_views
from grpo_trainer.errors import Unsupported, UserError, listed
from grpo_trainer.model.loading import MetaModel, meta_model


class SglangModel:
    """One SGLang worker's model, as the bridges need it."""

    takes_adapters = True

    def __init__(self, scheduler: Any) -> None:
        self._runner = scheduler.tp_worker.model_runner
        self._config = self._runner.model_config
        self._adapters = WorkerAdapters(scheduler)
        self.device: torch.device = next(self._runner.model.parameters()).device
        self.rank: int = get_parallel().tp_rank

    def shapes(self) -> dict[str, tuple[int, ...]]:
        name = self._config.model_path
        if method := self._config.quantization:
            raise Unsupported(
                f"The weights of '{name}' are quantised ({method}), so they cannot be replaced",
                code="model_quantised",
            )
        # SGLang's loaders do not say what they have skipped, so only a tensor that we can read back is proved.
        if hidden := sorted(self._meta.shapes.keys() - self.views().keys()):
            raise Unsupported(
                f"SGLang rearranges {listed(hidden)} of '{name}', so no update can be proved",
                code="layout_rearranged",
            )
        return self._meta.shapes

    def views(self) -> Mapping[str, Tensor]:
        return {} if self._config.quantization else checkpoint_views(self._runner.model, self._meta.shapes)

    def shareable(self) -> Iterable[Tensor]:
        raise Unsupported(
            "SGLang may repack its weights for its kernels after they are written, so a trainer cannot share them",
            code="layout_rearranged",
        )

    def load(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        self._runner.weight_updater.begin_weight_update()
        try:
            self._runner.model.load_weights(self._meta.as_stored(tensors))
        finally:
            fault = self._runner.weight_updater.end_weight_update(run_post_load=False)
        if fault:
            raise UserError(fault, code="weights_not_taken")

    def add_adapter(self, number: int, folder: Path) -> Mapping[str, Tensor]:
        return self._adapters.add(number, folder, self._meta.shapes)

    def remove_adapter(self, number: int) -> None:
        self._adapters.remove(number)

    @cached_property
    def _meta(self) -> MetaModel:
        return MetaModel(
            meta_model(self._config.model_path, self._config.dtype, self._runner.server_args.trust_remote_code)
        )
