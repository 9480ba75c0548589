"""Decodes an image's file as a viewer shows it. Pillow is imported only once there is an image."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from grpo_trainer.errors import UserError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MOST_BYTES = 10 * 2**20
MOST_PIXELS = 50_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""Not all that Pillow knows, since it reads some by running another program."""


def is_picture(value: Any) -> bool:
    """True for one of Pillow's images."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def decoded(content: bytes, longest_side: int | None = None) -> "Picture":
    """The image in sRGB: upright, over white where it is transparent, and shrunk if it is over `longest_side`."""
    from PIL import Image, ImageOps

    with _opened(content) as given:
        picture = ImageOps.exif_transpose(given)
        if picture.mode.startswith("I;16"):  # Converting would clip it at 255.
            picture = picture.convert("I").point(lambda value: value / 257)
        opacity = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
        picture = _in_srgb(picture)
        if opacity:
            picture = Image.composite(picture, Image.new("RGB", picture.size, "white"), opacity)
        if longest_side:
            picture.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS, reducing_gap=None)
    picture.info = {}  # Its profile and its orientation have been applied.
    return picture


def require_whole(content: bytes) -> None:
    """Refuse a file that is no image, is cut short or is too large. For a JPEG, this costs less than decoding."""
    with _opened(content) as picture:
        picture.draft(None, (1, 1))
        picture.load()


def encoded(picture: "Picture", kind: str = "PNG") -> bytes:
    """The bytes of a file, which keep the picture's orientation and profile."""
    file, kept = io.BytesIO(), {"exif": picture.getexif(), "icc_profile": picture.info.get("icc_profile")}
    picture.save(file, "TIFF" if picture.mode in ("CMYK", "YCbCr", "LAB", "F") else kind, **kept)
    if file.tell() > MOST_BYTES and picture.format in ("JPEG", "MPO"):  # A phone's photo is five times as large as PNG.
        picture.save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0, **kept)
    return file.getvalue()


def _in_srgb(picture: "Picture") -> "Picture":
    from PIL import ImageCms

    plain = picture.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(picture.mode, "RGB"))
    if profile := picture.info.get("icc_profile"):
        try:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(plain, io.BytesIO(profile), srgb, outputMode="RGB") or plain
        except ImageCms.PyCMSError:  # A viewer too passes over a profile that is damaged, or is another mode's.
            pass
    return plain.convert("RGB")


@contextmanager
def _opened(content: bytes) -> Iterator["Picture"]:
    """Whatever goes wrong with the file within the block is a UserError."""
    from PIL import Image

    if len(content) > MOST_BYTES:
        raise too_large(f"{len(content):,} bytes")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=FORMATS) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise too_large(f"{picture.width} x {picture.height} pixels")
            yield picture
    except Image.DecompressionBombError:
        raise too_large("too many pixels") from None
    except Image.UnidentifiedImageError:
        cause = f"the image is none of {', '.join(FORMATS)}"
        raise UserError(cause, "save it as one of those", code="image_invalid") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UserError(f"the image is broken ({error})", "save it again", code="image_invalid") from None


def too_large(size: str) -> UserError:
    return UserError(
        f"the image has {size}, and the limit is {MOST_BYTES >> 20} MiB and {MOST_PIXELS:,} pixels",
        "shrink it",
        code="image_too_large",
    )
