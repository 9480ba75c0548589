"""A model's tensors as transformers has them, for an engine that holds the model in a way of its own."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from grpo_trainer.models.internals import in_stored_form
from grpo_trainer.models.loading import distinct_tensors, weightless_model


class Outline:
    def __init__(self, model_name: str, dtype: torch.dtype) -> None:
        self._model = weightless_model(model_name, dtype)
        self.shapes = {name: tuple(each.shape) for name, each in distinct_tensors(self._model).items()}

    def as_stored(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """An engine's loader knows the tensors of a model's files, which for some models are not those in memory."""
        for name, tensor in tensors:
            if name in self._stored_unchanged:
                yield name, tensor
            else:
                yield from in_stored_form(self._model, {name: tensor}).items()

    @cached_property
    def _stored_unchanged(self) -> set[str]:
        """Found once, as every conversion searches the whole model, and the server is paused meanwhile."""
        tensors = distinct_tensors(self._model)
        stored = in_stored_form(self._model, dict(tensors))
        return {name for name, tensor in tensors.items() if stored.get(name) is tensor}
