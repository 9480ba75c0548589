"""Shows images to a model whose sequences are packed, padded or cached, where its own forward pass could not.

The tower encodes each distinct image once, and its features replace the embeddings of that image's tokens.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo_trainer.model.processor import TOKEN_TYPES, ImageProcessor, trial_image
from grpo_trainer.model.wrappers import tower_parameters
from grpo_trainer.wire.episodes import Ints
from grpo_trainer.wire.images import Image

KEPT_FEATURE_BYTES = 256 * 2**20
"""On the host, of a tower that is not trained."""


class Placed(NamedTuple):
    """One sequence of a forward pass."""

    ids: Ints
    images: Sequence[Image]
    places: Ints
    """Where each of its tokens lies in the pass's flattened input."""


class Vision:
    """A model that has its tower, with its processor."""

    def __init__(self, model: PreTrainedModel, processor: ImageProcessor) -> None:
        self._model, self.processor = model, processor
        self._tower = list(tower_parameters(model))
        arguments = inspect.signature(model.base_model.forward).parameters
        self._types_argument = next((name for name in TOKEN_TYPES if name in arguments), None)
        self.has_own_positions = hasattr(model.base_model, "get_rope_index")
        """True if an image's tokens have a row and a column, as under Qwen's multimodal RoPE."""
        self.is_causal = self.has_own_positions or not self._types_argument
        """False if an image's tokens may attend to each other in both directions, as Gemma's do."""
        self._kept: OrderedDict[Image, Tensor] = OrderedDict()

    def forget(self) -> None:
        """Drop the features that are kept, since the tower may have changed."""
        self._kept.clear()

    @contextmanager
    def showing(
        self, sequences: Sequence[tuple[Ints, Sequence[Image], Ints]], shape: tuple[int, ...]
    ) -> Iterator[dict[str, Tensor]]:
        """Within the block, a pass over ids of this shape sees the sequences' images. Yields its further arguments."""
        device, size = self._model.device, shape[0] * shape[1]
        slots: dict[int, tuple[Image, Ints]] = {}  # By the first, since sequences with a common prefix share them.
        positions = np.zeros((3, size), np.int64)
        for ids, images, places in sequences:
            own = self.processor.slots(ids, images)
            slots |= {int(places[at[0]]): (image, places[at]) for image, at in zip(images, own, strict=True)}
            if self.has_own_positions:
                positions[:, places] = self.positions(ids, images)
        features = {image: self._features(image) for image in dict.fromkeys(image for image, _ in slots.values())}
        filled = torch.tensor(np.concatenate([at for _, at in slots.values()]), device=device)
        values = torch.cat([features[image] for image, _ in slots.values()])

        def fill(_: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
            if inputs[0].shape != shape:  # Gemma 4 also looks up its padding token.
                return embedded
            return embedded.flatten(0, 1).index_copy(0, filled, values.to(embedded.dtype)).view_as(embedded)

        arguments = {}
        if self.has_own_positions:
            arguments["position_ids"] = torch.tensor(positions, device=device).view(3, *shape)
        elif self._types_argument:
            arguments[self._types_argument] = filled.new_zeros(size).index_fill(0, filled, 1).view(shape)
        with self._model.get_input_embeddings().register_forward_hook(fill):
            yield arguments

    def positions(self, ids: Ints, images: Sequence[Image]) -> Ints:
        """[3, token], for a model that has positions of its own."""
        if not images:
            return np.tile(np.arange(len(ids)), (3, 1))
        grids = torch.cat([self.processor.expansion(image).grid for image in images])  # type: ignore[misc]
        found, _ = self._model.base_model.get_rope_index(
            torch.tensor(ids)[None], mm_token_type_ids=self._token_types(ids, images), image_grid_thw=grids
        )
        return found[:, 0].numpy()

    def plain_arguments(self, ids: Ints, images: Sequence[Image]) -> dict[str, Tensor]:
        """With these, the model's own forward pass sees the images of one sequence."""
        types = {self._types_argument: self._token_types(ids, images)} if self._types_argument else {}
        return self._on_device(self.processor.pixels(*images) | types)

    def with_whole_tower(self, states: Tensor) -> Tensor:
        """The same values. Under FSDP every rank must reduce the same gradients, whichever images it had."""
        trained = [each for name in self._tower if (each := self._model.get_parameter(name)).requires_grad]
        if not (trained and states.requires_grad):
            return states
        return states + 0 * torch.stack([each.flatten()[0].to(states.dtype) for each in trained]).sum()

    @torch.no_grad()
    def require_agreement(self) -> None:
        """Raise unless `showing` gives what the model's own pass does. Qwen3-VL also adds features to later layers."""
        image, text = trial_image(), np.arange(10, 14)
        ids = np.concatenate([text, self.processor.expansion(image).ids, text])
        inputs = {"input_ids": torch.tensor(ids[None], device=self._model.device), "use_cache": False}
        with self.showing([Placed(ids, [image], np.arange(len(ids)))], (1, len(ids))) as arguments:
            ours = self._model.base_model(**inputs, **arguments)[0]
        torch.testing.assert_close(ours, self._model.base_model(**inputs, **self.plain_arguments(ids, [image]))[0])
        self.forget()

    def _token_types(self, ids: Ints, images: Sequence[Image]) -> Tensor:
        types = torch.zeros(1, len(ids), dtype=torch.long)
        types[0, np.concatenate(self.processor.slots(ids, images))] = 1
        return types

    def _features(self, image: Image) -> Tensor:
        """[slot, channel]."""
        if image in self._kept:
            self._kept.move_to_end(image)
            return self._kept[image].to(self._model.device)
        encode = self._model.base_model.get_image_features
        pixels = self._on_device(self.processor.pixels(image))
        pooled = encode(**pixels, return_dict=True).pooler_output
        features = torch.cat([each.reshape(-1, each.shape[-1]) for each in pooled])
        if not any(self._model.get_parameter(name).requires_grad for name in self._tower):
            self._kept[image] = features.cpu()
            while sum(each.nbytes for each in self._kept.values()) > KEPT_FEATURE_BYTES:
                self._kept.popitem(last=False)
        return features

    def _on_device(self, tensors: dict[str, Any]) -> dict[str, Tensor]:
        device, dtype = self._model.device, self._model.dtype
        return {name: each.to(device, dtype if each.is_floating_point() else None) for name, each in tensors.items()}
