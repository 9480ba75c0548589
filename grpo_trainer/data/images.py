"""Reads the images of a row: from its columns, and from the parts of its chat."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from grpo_trainer.base.pictures import MOST_BYTES, too_large
from grpo_trainer.config.files import INPUTS
from grpo_trainer.data.values import object_in
from grpo_trainer.errors import UserError
from grpo_trainer.wire.images import Image

IMAGE_COLUMNS = ("image", "images")
_BASE64 = re.compile(r"iVBORw0|/9j/|UklGR|R0lGOD|Qk[0-3]|SUkq|TU0A")
"""How each of the formats begins."""
_FILE_NAME = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|heic|avif|svg)\b|^(data:|\w+://)", re.IGNORECASE)
IMAGES_FOUND = "images_found"


def images_found() -> UserError:
    """For data with images, while it is open whether the model sees any. Whoever knows reads the data again."""
    return UserError("it has images", "pass --images or --no-images", code=IMAGES_FOUND)


def is_stored_file(cell: Any) -> bool:
    """True for what `datasets` stores for an image or a sound, whatever its column is called."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and first.keys() == {"bytes", "path"}


def may_be_image(cell: Any) -> bool:
    """False for another kind of `image`, such as a container's name."""
    return not isinstance(cell, str) or bool(_BASE64.match(cell) or _FILE_NAME.search(cell))


def images_of(cell: Any, folder: Path) -> list[Image]:
    """A cell's images: none, one or a list. `folder` is that of the data's file."""
    cell = object_in(cell)
    given = cell if isinstance(cell, list) else [cell]
    return [image_at(each, folder) for each in given if each == each and each not in (None, "")]


def image_at(source: Any, folder: Path) -> Image:
    """From bytes, base64, a data: URL or a path; or from an object with one of them, as `datasets` and verl write."""
    if isinstance(source, dict):
        source = next(filter(None, map(source.get, ("bytes", "path", "image", "url"))), None)
    if isinstance(source, bytes):
        return Image.of(source)
    if not isinstance(source, str):
        cause = f"its image is {source!r:.40}"
        raise UserError(cause, "give a path, the file's bytes, or a data: URL", code="image_invalid")
    if (source := source.strip()).startswith("file://"):
        source = unquote(source.removeprefix("file://"))
    if source.startswith("data:") or "://" in source[:20]:
        return Image.parse(source)
    if _BASE64.match(source):
        with suppress(UserError):
            return Image.parse(source)
    return Image.of(_read(source, folder))


def _read(name: str, folder: Path) -> bytes:
    """Rows that a script has given lie in the run directory, and their paths begin in the working folder."""
    name = os.path.expanduser(name.replace("\\", "/"))
    places = [folder / name, *[Path(name)] * (INPUTS in folder.parts[-2:])]
    if (path := next(filter(os.path.isfile, places), None)) is None:
        remedy = "give its path from the data file's folder; or if the column is no picture, pass --no-images"
        raise UserError(f"there is no image {str(places[-1])!r:.200}", remedy, code="image_missing")
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise too_large(f"{size:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})", "check it", code="image_missing") from None
