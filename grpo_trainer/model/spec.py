"""Which model to train, and in what form. It needs no torch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from grpo_trainer.base.adapter_files import merge_first
from grpo_trainer.base.model_files import base_of, has_tokenizer, is_adapter
from grpo_trainer.config.training import LoraOptions
from grpo_trainer.errors import Unsupported, UserError
from grpo_trainer.model.quantisation import DEQUANTISED_METHODS, four_bit_kind, stored_quantisation


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to load a trainer's model."""

    name: str
    """A Hugging Face model name, or a folder."""
    dtype: str = "float32"
    lora: LoraOptions | None = None
    """With these, the base is frozen and an adapter is trained."""
    unadaptable: tuple[str, ...] = ()
    """Kinds of linear layer that get no adapter, since a server would sample without it."""
    trust_remote_code: bool = False
    load_in_4bit: bool = False
    adapter: str | None = None
    """The folder of a saved adapter to start from. `name` is then its base."""
    images: bool = False
    """True if it has its vision tower."""
    image_size: int | None = None
    trains_tower: bool = False

    def __post_init__(self) -> None:
        if self.trains_tower and not self.images:
            cause = "--train-vision-tower would have no effect, as the model is shown no images"
            raise UserError(cause, "leave it out, or give the server --images", code="flags_conflict")
        if self.images and (self.load_in_4bit or self.stored_quantisation):
            raise Unsupported(
                f"'{self.name}' is held quantised, and such a model is shown no images",
                "use its 16-bit weights, without --load-in-4bit; or for text alone, pass --no-images",
                code="images_unsupported",
            )

    @cached_property
    def stored_quantisation(self) -> dict[str, Any]:
        """How the model's files are quantised. It is empty if they are not."""
        return stored_quantisation(self.name)

    @property
    def four_bit_kind(self) -> str | None:
        """nf4 or fp4, if the flag or the model's files give its linear layers 4 bits."""
        return four_bit_kind(self.stored_quantisation, self.load_in_4bit)

    @property
    def dequantises(self) -> bool:
        """True if the files are FP8 or MXFP4, and are expanded to be an adapter's base."""
        return self.lora is not None and self.stored_quantisation.get("quant_method") in DEQUANTISED_METHODS

    def with_start(self) -> "ModelSpec":
        """If `name` is an adapter's folder, the spec of its base with that adapter on it; else this spec."""
        if not is_adapter(self.name):
            return self
        if not self.lora:
            raise merge_first(self.name, "the whole model is asked for", "is an adapter")
        return replace(self, name=base_of(self.name), adapter=self.name)

    @property
    def tokenizer(self) -> str:
        """Where to load the tokenizer from."""
        return self.adapter if self.adapter and has_tokenizer(self.adapter) else self.name
