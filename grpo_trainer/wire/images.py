"""Images as they travel: whole, as a data: URL, or by reference, as the hash of their file.

In a chat, either is the URL of one of OpenAI's image parts. No other URL is ever followed.
"""

import base64
import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo_trainer.base.pictures import decoded, encoded, is_picture
from grpo_trainer.errors import UserError

REFERENCE = "sha256:"
IMAGES_A_SAMPLE = 64
THUMBNAIL_PIXELS = 192
MARKER = "<image>"
"""Where a text wants one of its row's images, as in verl's and LLaMA-Factory's files."""
_KINDS = {b"\x89P": "png", b"\xff\xd8": "jpeg", b"RI": "webp", b"GI": "gif", b"BM": "bmp", b"II": "tiff", b"MM": "tiff"}

Part = dict[str, Any]
Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class Image:
    """An image's file. Two are equal if their bytes are."""

    reference: str
    content: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, content: bytes) -> "Image":
        return cls(REFERENCE + hashlib.sha256(content).hexdigest(), content)

    @classmethod
    def parse(cls, text: Any) -> "Image":
        """From a data: URL, or from bare base64."""
        if isinstance(text, str):
            try:
                data = text.partition(";base64,")[2] if text.startswith("data:") else text
                if content := base64.b64decode("".join(data.split()), validate=True):
                    return cls.of(content)
            except ValueError:
                pass
        remedy = "give the file itself, as no URL is fetched" if "://" in str(text)[:20] else "give a data: URL"
        raise UserError(f"the image {text!r:.60} is not in base64", remedy, code="image_invalid")

    @property
    def url(self) -> str:
        """The data: URL."""
        return f"data:image/{_KINDS.get(self.content[:2], 'png')};base64,{base64.b64encode(self.content).decode()}"

    def thumbnail(self) -> str:
        """The data: URL of a small copy."""
        return Image.of(encoded(decoded(self.content, THUMBNAIL_PIXELS), "JPEG")).url


def as_url(value: Any) -> Any:
    """A data: URL for a file's `Path` or bytes, or for one of Pillow's images. Any other value stays as it is."""
    content = encoded(value) if is_picture(value) else value.read_bytes() if isinstance(value, Path) else value
    return Image.of(content).url if isinstance(content, bytes) else value


def image_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def is_image_part(part: Any) -> bool:
    """True for an image in a message's content, in any of OpenAI's forms or transformers'."""
    return isinstance(part, dict) and part.get("type") in ("image_url", "input_image", "image")


def source_of(part: Part) -> Any:
    """Where an image part says that its image is. None if the part only marks a place."""
    source = next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None)
    return source["url"] if isinstance(source, dict) and "url" in source else source


def part_by_url(given: Any) -> Part:
    """OpenAI's part for one of Pillow's images, or for an image part in any form."""
    return image_part(as_url(source_of(given) if isinstance(given, dict) else given))


def image_parts(messages: Chat) -> Iterator[Part]:
    for message in messages:
        if isinstance(message, dict) and isinstance(content := message.get("content"), list):
            yield from filter(is_image_part, content)


def images_in(messages: Chat) -> tuple[Image, ...]:
    """A chat's images, in order. Each must be there whole."""
    return tuple(Image.parse(source_of(part)) for part in image_parts(messages))


def with_image_parts(messages: Chat, change: Callable[[Part], Part]) -> Chat:
    """The chat with each image part changed, in order. A message without one is not copied."""
    return [
        message | {"content": [change(part) if is_image_part(part) else part for part in message["content"]]}
        if any(image_parts([message]))
        else message
        for message in messages
    ]


def by_reference(messages: Chat) -> Chat:
    """The chat without its images' bytes: for a transcript, of which a group has many."""

    def referred(part: Part) -> Part:
        try:
            return image_part(Image.parse(source_of(part)).reference)
        except UserError:  # It is a reference already, or its episode has failed for it.
            return part

    return with_image_parts(messages, referred)


def with_images_placed(messages: Chat, urls: list[str]) -> Chat:
    """Put a row's images where its chat marks places for them, or else before the first user's text."""
    if not any(source_of(part) is None for part in image_parts(messages)):
        messages = [each if each["role"] == "assistant" else _split_at_markers(each) for each in messages]
    places, unplaced = sum(source_of(part) is None for part in image_parts(messages)), iter(urls)
    if places == len(urls):
        return with_image_parts(messages, lambda part: part if source_of(part) else image_part(next(unplaced)))
    first = next((at for at, each in enumerate(messages) if each["role"] == "user"), None)
    if places or first is None:
        cause = f"its prompt has places for {places} image(s), and it has {len(urls)}"
        raise UserError(cause, "mark one place for each", code="image_invalid")
    content = [*map(image_part, urls), *_as_parts(messages[first]["content"])]
    return [*messages[:first], messages[first] | {"content": content}, *messages[first + 1 :]]


def with_runs_counted(prompt: str) -> str:
    """A decoded prompt for a reader, who needs to see an image's token only once."""
    return re.sub(r"(<[^<>]{1,30}>)\1{7,}", lambda run: f"[{len(run[0]) // len(run[1])} x {run[1]}]", prompt)


def _split_at_markers(message: dict[str, Any]) -> dict[str, Any]:
    parts: list[Part] = []
    for part in (given := _as_parts(message.get("content"))):
        if not (isinstance(part, dict) and isinstance(part.get("text"), str) and MARKER in part["text"]):
            parts.append(part)
            continue
        for at, text in enumerate(part["text"].split(MARKER)):
            parts += [{"type": "image"}] * bool(at) + _as_parts(text)
    return message if parts == given else message | {"content": parts}


def _as_parts(content: Any) -> list[Part]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []
