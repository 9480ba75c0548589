"""The field `images` of a posted group.

It has an item for each sequence: null, an image or a list of images. A lone text is an image of every sequence. An
image is in base64, a data: URL, or a reference to one that stands earlier in the group, or that the rollout API holds.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from grpo_trainer.errors import UserError
from grpo_trainer.wire.images import IMAGES_A_SAMPLE, REFERENCE, Image

Fetch = Callable[[str], Image]
"""Gets an image by its reference."""


def has_images(posted: Any) -> bool:
    return any(posted) if isinstance(posted, list) else bool(posted)


def write_images(by_sequence: Sequence[Sequence[Image]]) -> list[list[str]] | None:
    """Each image is written out once."""
    written: set[Image] = set()

    def text(image: Image) -> str:
        is_new = image not in written
        written.add(image)
        return image.url if is_new else image.reference

    return [list(map(text, images)) for images in by_sequence] if any(by_sequence) else None


def read_images(posted: Any, sequences: int, fetch: Fetch | None = None) -> list[tuple[Image, ...]]:
    """Each sequence's images. Raises UserError."""
    if not has_images(posted):
        return [()] * sequences
    items = posted if isinstance(posted, list) else [posted] * sequences
    rows = [each if isinstance(each, list) else [each] if each else [] for each in items]
    if len(rows) != sequences or not all(isinstance(text, str) for row in rows for text in row):
        remedy = f"send a text, or a list of texts, for each of the {sequences} sequences"
        raise UserError("images has another shape", remedy, code="image_invalid")
    if max(map(len, rows)) > IMAGES_A_SAMPLE:
        raise UserError(f"images has over {IMAGES_A_SAMPLE} for one sequence", code="over_limit")
    known: dict[str, Image] = {}

    @cache
    def image_of(text: str) -> Image:
        if not text.startswith(REFERENCE):
            image = Image.parse(text)
            return known.setdefault(image.reference, image)
        if text in known:
            return known[text]
        if fetch is None:
            raise UserError(f"images refers to {text:.80}", "send that image itself first", code="image_missing")
        return fetch(text)

    return [tuple(map(image_of, row)) for row in rows]
