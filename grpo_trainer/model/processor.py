"""Turns an image into the ids and the pixels that a model takes. Servers and trainers all do it here, and so alike."""

import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import AutoImageProcessor, AutoProcessor

from grpo_trainer.base.model_files import base_of, processor_settings
from grpo_trainer.base.pictures import decoded, encoded
from grpo_trainer.errors import UserError
from grpo_trainer.model.loading import load_config
from grpo_trainer.wire.episodes import Ints
from grpo_trainer.wire.images import Image

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_OF_TEXT = ("input_ids", "attention_mask", *TOKEN_TYPES)


class Expansion(NamedTuple):
    """What stands in a prompt for one image."""

    text: str
    ids: Ints
    """Among them, the image token marks the slots that the image's features fill."""
    grid: Tensor | None
    """Its rows and columns of patches, for a model whose positions follow them."""


class ImageProcessor:
    """A model's own processor, at one resolution. Any thread may use it."""

    def __init__(self, model_name: str, image_size: int | None = None, trust_remote_code: bool = False) -> None:
        base, self._size, self._lock = base_of(model_name), image_size, threading.Lock()
        try:
            self._processor = AutoProcessor.from_pretrained(base, trust_remote_code=trust_remote_code)
            # Left to itself it resizes by torchvision where that is installed, which gives other pixels.
            self._processor.image_processor = AutoImageProcessor.from_pretrained(
                base, trust_remote_code=trust_remote_code, backend="pil"
            )
            self.placeholder: str = self._processor.image_token
            """The token that a chat template writes for an image."""
            self.token_id: int = load_config(base, trust_remote_code).image_token_id
        except (OSError, ValueError, ImportError, AttributeError) as error:
            cause = f"Cannot load the image processor of '{model_name}' ({' '.join(str(error).split())[:200]})"
            remedy = "install torchvision" if "orchvision" in str(error) else "give a whole vision-language model"
            raise UserError(cause, remedy, code="model_unloadable") from None
        self.settings = processor_settings(base, image_size)
        self.tokens = frozenset({self.placeholder, self._processor.tokenizer.convert_ids_to_tokens(self.token_id)})
        """Those that no user's text may become."""
        self._processed = lru_cache(8)(self._process)
        self.expansion = lru_cache(256)(self._expansion)

    def picture(self, image: Image) -> Any:
        """What the processor is given."""
        return decoded(image.content, self._size)

    def pixels(self, *images: Image) -> dict[str, Tensor]:
        """The model's arguments for a prompt with these images, but for those of its text."""
        return {name: each for name, each in self._processed(*images).items() if name not in _OF_TEXT}

    def slots(self, ids: Ints, images: Sequence[Image]) -> list[Ints]:
        """For each image, the places in `ids` that its features fill.

        A whole expansion is looked for, since a model may have sampled a stray image token in an earlier turn.
        """
        found, candidates = [], np.flatnonzero(ids == self.token_id)
        for number, image in enumerate(images, 1):
            own = self.expansion(image).ids
            marks = np.flatnonzero(own == self.token_id)
            span = own[marks[0] : marks[-1] + 1]
            start = next((at for at in candidates if np.array_equal(ids[at : at + len(span)], span)), None)
            if start is None or self.token_id in ids[start + len(span) :][:1]:
                raise UserError(
                    f"The prompt does not have the {len(marks)} tokens of its image {number}",
                    "build it with the model's own processor, at the server's --image-size",
                    code="image_misplaced",
                )
            found.append(marks - marks[0] + start)
            candidates = candidates[candidates > found[-1][-1]]
        return found

    def _expansion(self, image: Image) -> Expansion:
        processed = self._processed(image)
        ids = processed["input_ids"][0].numpy()
        with self._lock:
            text = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Expansion(text, ids, processed.get("image_grid_thw"))

    def _process(self, *images: Image) -> Any:
        pictures, text = [list(map(self.picture, images))], [self.placeholder * len(images)]
        try:
            with self._lock:
                return self._processor(
                    images=pictures, text=text, add_special_tokens=False, return_tensors="pt", **self.settings
                )
        except ValueError as error:  # Such as Qwen's, for a very long and thin image.
            raise UserError(f"The model's processor refuses an image ({error})", code="image_invalid") from None


processor_for = lru_cache(4)(ImageProcessor)
"""One for all who ask within a process, so that they share its caches."""


@cache
def trial_image() -> Image:
    """Coloured noise, wider than it is high, for the trials and the probe."""
    from PIL.Image import fromarray

    return Image.of(encoded(fromarray(np.random.default_rng(0).integers(256, size=(48, 80, 3), dtype=np.uint8))))
