"""What a plan is made from: the model's shape, and the GPUs. They are plain data, so that planning needs no torch."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from grpo_trainer.base.adapter_files import trained_in_4bit
from grpo_trainer.base.model_files import base_of, canonical_name
from grpo_trainer.errors import Unsupported, UserError, decode_error
from grpo_trainer.model.quantisation import FOUR_BIT_BYTES

GB = 10**9


@dataclass(frozen=True)
class Linear:
    """A linear layer that an adapter may change."""

    name: str
    layer: int | None
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Tower:
    """A vision tower, with its projector."""

    parameters: int
    layers: int
    kept: int
    """The values that one layer keeps for the backward pass, for all the patches of one token of a prompt."""


@dataclass(frozen=True)
class ModelShape:
    """Sizes are in values, not bytes. Those of activations are for one token in one layer."""

    parameters: int
    layer_parameters: list[int]
    largest_tensor: int
    linears: list[Linear]
    hidden: int
    vocab: int
    tied_head: bool
    heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    """Of all the experts that a token visits, in a mixture of them."""
    norm_width: int
    """Of all of a layer's norms together."""
    eager_attention: bool
    packs: bool
    recomputes: bool
    rearranged_by_vllm: bool
    """vLLM holds experts and latent attention in a layout of its own, which a trainer cannot share."""
    quantised_bits: int | None
    """Of a checkpoint that is quantised by another method than bitsandbytes' 4 bits."""
    four_bit_values: int = 0
    """Of the linear layers that have 4 bits, or that --load-in-4bit would give them."""
    in_four_bits: bool = False
    dequantised_by_trainer: bool = False
    tower: Tower | None = None
    """If the model is shown images. `parameters` includes its own."""
    teacher: "ModelShape | None" = None
    """Of the model that the trainer consults under --algorithm distill."""
    teacher_is_own: bool = False
    """True if the teacher is this model, or the base of this adapter. Under LoRA it then takes no copy."""

    @property
    def layers(self) -> int:
        return len(self.layer_parameters)

    def loaded(self, load_in_4bit: bool) -> "ModelShape":
        """The model as it is held with or without that flag."""
        if load_in_4bit and not self.four_bit_values:
            raise Unsupported(
                "Only a model that has plain linear layers, no experts and no other quantisation can be held in 4 bits",
                "leave out --load-in-4bit",
                code="four_bit_unsupported",
            )
        return replace(self, in_four_bits=True) if load_in_4bit else self

    def taught_by(self, teacher: str | None, own_name: str, measure: Callable[[str], "ModelShape"]) -> "ModelShape":
        """This shape with that of a local teacher, if there is one. `measure` reads a model's shape."""
        if teacher is None:
            return self
        is_own = canonical_name(teacher) in map(canonical_name, (own_name, base_of(own_name)))
        shape = self if is_own else measure(teacher).loaded(trained_in_4bit(teacher))
        return replace(self, teacher=shape, teacher_is_own=is_own)

    def expanded_layer_bytes(self, width: int) -> int:
        """A 4-bit layer is expanded for each product, one layer at a time."""
        return max(each.inputs * each.outputs for each in self.linears) * width if self.in_four_bits else 0

    def weight_bytes(self, width: int) -> int:
        """A quantiser shrinks the layers only, and adds a scale to each block of them."""
        if self.in_four_bits:
            return int(self.four_bit_values * FOUR_BIT_BYTES) + (self.parameters - self.four_bit_values) * width
        in_layers = sum(self.layer_parameters)
        layer_width = self.quantised_bits / 8 * 1.1 if self.quantised_bits else width
        return int(in_layers * layer_width) + (self.parameters - in_layers) * width


@dataclass(frozen=True)
class Gpu:
    """A GPU's memory in bytes, and whether it has bfloat16."""

    total: int
    free: int
    has_bfloat16: bool = True


@dataclass(frozen=True)
class Survey:
    """What a plan needs to know of the model and of the machine."""

    shape: ModelShape
    gpus: list[Gpu]


def survey(
    model_name: str, gpus: Sequence[str] | None, trust_remote_code: bool = False, images: bool = False
) -> Survey:
    """Read the model's shape and these GPUs, or with None the first visible one.

    A child process does it, as whoever asks CUDA for its free memory holds a context on that GPU until it ends.
    """
    command = [sys.executable, "-P", "-m", "grpo_trainer.model.plan.survey", model_name, str(trust_remote_code)]
    variables = os.environ | ({} if gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(gpus)})
    command += [str(1 if gpus is None else len(gpus)), str(images)]
    child = subprocess.run(command, env=variables, capture_output=True)
    if child.returncode == UserError.EXIT_CODE:
        raise decode_error(child.stdout.splitlines()[-1])
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"Cannot plan the memory ({last_words}).", code="plan_failed")
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=Survey)
