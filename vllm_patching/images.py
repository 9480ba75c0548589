"""Gives vLLM a prompt with images, under exactly our ids and our pixels."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from grpo_trainer.errors import Refused
from grpo_trainer.wire.images import Image

if TYPE_CHECKING:
    from grpo_trainer.model.processor import ImageProcessor


async def prompt_with_images(
    renderer: Any, processor: "ImageProcessor", ids: list[int], images: Sequence[Image]
) -> Any:
    """vLLM's input. By itself, vLLM would expand each image's token again, and resize by another library."""
    items = {image: await _item(renderer, processor, image) for image in dict.fromkeys(images)}
    ranges = []
    for slots in processor.slots(np.array(ids), images):
        is_slot = torch.zeros(slots[-1] + 1 - slots[0], dtype=torch.bool)
        is_slot[slots - slots[0]] = True
        ranges.append(PlaceholderRange(int(slots[0]), len(is_slot), None if is_slot.all() else is_slot))
    arguments = MultiModalKwargsItems({"image": [items[image] for image in images]})
    return mm_input(ids, arguments, {"image": [image.reference for image in images]}, {"image": ranges})


async def _item(renderer: Any, processor: "ImageProcessor", image: Image) -> Any:
    """One image's arguments, in the fields and shapes that vLLM's model takes."""
    picture, pixels = await asyncio.to_thread(lambda: (processor.picture(image), processor.pixels(image)))
    placeholder = renderer.get_tokenizer().convert_tokens_to_ids(processor.placeholder)
    prompt = {"prompt_token_ids": [placeholder], "multi_modal_data": {"image": [picture]}}
    [rendered] = await renderer.render_cmpl_async([prompt])
    [item] = rendered["mm_kwargs"]["image"]
    for name in item.keys() & pixels.keys():
        if (theirs := item[name].data).numel() != pixels[name].numel():
            cause = f"vLLM's processor gives an image's {name} another size than transformers' does"
            raise Refused(500, cause, "leave out vLLM's own flags for images", code="engine_failed")
        item[name].data = pixels[name].to(theirs.dtype).reshape(theirs.shape)
    return item
