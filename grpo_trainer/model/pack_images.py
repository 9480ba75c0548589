"""The images of a trainer's micro-batch."""

from collections.abc import Callable

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.errors import UserError
from grpo_trainer.model.packing import Pack, inputs_of
from grpo_trainer.model.processor import ImageProcessor
from grpo_trainer.model.vision import Placed, Vision
from grpo_trainer.wire.episodes import Ints, Sample


class PackImages:
    """Makes a pack's forward pass see its samples' images."""

    def __init__(self, model: PreTrainedModel, processor: ImageProcessor) -> None:
        self._vision = Vision(model, processor)
        self.is_plain = False
        """True if a sample with images must go alone, through the model's own forward pass."""

    @property
    def suit_a_tree(self) -> bool:
        """A tree's mask lets no token attend to a later one."""
        return self._vision.is_causal and not self.is_plain

    def error(self) -> float:
        """For the scorer's trial. Both sides run the same kernels, so any difference raises."""
        self._vision.require_agreement()
        return 0.0

    def run(self, forward: Callable[..., Tensor], pack: Pack, places: list[Ints], shape: tuple[int, ...]) -> Tensor:
        """`forward` takes the model's further arguments. `places` and `shape` are those of its ids."""
        for sample in pack.samples:
            self._require_every_image(sample)
        placed = [Placed(inputs_of(each), each.images, at) for each, at in zip(pack.samples, places, strict=True)]
        if not any(each.images for each in placed):
            states = forward()
        elif self.is_plain:
            states = forward(**self._vision.plain_arguments(placed[0].ids, placed[0].images))
        else:
            with self._vision.showing(placed, shape) as arguments:
                states = forward(**arguments)
        return self._vision.with_whole_tower(states)

    def _require_every_image(self, sample: Sample) -> None:
        """Else a group that was posted without its images would be trained on as if the model had been blind."""
        processor, ids = self._vision.processor, inputs_of(sample)
        accounted_for = np.concatenate([sample.positions, *processor.slots(ids, sample.images)])
        if len(np.setdiff1d(np.flatnonzero(ids == processor.token_id), accounted_for)):
            cause = f"A sample's prompt has the tokens of more images than the {len(sample.images)} that came with it"
            raise UserError(cause, "post each sequence's images in the group's 'images'", code="image_misplaced")
