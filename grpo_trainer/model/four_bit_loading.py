"""Builds a model with 4-bit layers, and fills it from plain files or from files that bitsandbytes has quantised.

Plain weights are quantised from the values in the files, whatever the model's dtype. So every role arrives at the
same bytes, and none ever holds the model in 16 bits.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import FineGrainedFP8Config, GenerationConfig, Mxfp4Config, PreTrainedModel

from grpo_trainer.base.devices import release_freed_memory
from grpo_trainer.base.model_files import weight_files
from grpo_trainer.errors import Unsupported, UserError
from grpo_trainer.model.capabilities import capabilities_of
from grpo_trainer.model.four_bit import FourBitLinear, four_bit_layers, quantised_chunks
from grpo_trainer.model.internals import forget_dequantising, in_stored_form
from grpo_trainer.model.loading import linear_layers, load_model, meta_model
from grpo_trainer.model.quantisation import BLOCK_SIZE, DEQUANTISED_METHODS, experts_refusal, require_bitsandbytes
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.model.storage import Part, StoredWeights, shards_of


def four_bit_meta_model(spec: ModelSpec) -> PreTrainedModel:
    """A weightless model whose linear layers have 4 bits: those that the files hold so, or else all but the head."""
    require_bitsandbytes()
    model = meta_model(spec.name, getattr(torch, spec.dtype), spec.trust_remote_code)
    if capabilities_of(model).has_experts:
        raise experts_refusal(spec.name)
    layers = {name: each for name, each in linear_layers(model).items() if isinstance(each, nn.Linear)}
    if spec.stored_quantisation:
        files = _LayerFiles(spec.name, model)
        layers = {name: each for name, each in model.named_modules() if files.holds_packed(name)}
    if not layers or not all(
        isinstance(each, nn.Linear) and each is not model.get_output_embeddings() for each in layers.values()
    ):
        raise _unsupported(spec.name, "only plain linear layers, and not the output head, can have 4 bits")
    for name, layer in layers.items():
        model.set_submodule(name, FourBitLinear(layer, str(spec.four_bit_kind)).eval())
    return model


def load_four_bit(spec: ModelSpec, device: torch.device) -> PreTrainedModel:
    """Load the whole model onto the device, a part of a layer at a time."""
    model = four_bit_meta_model(spec)
    made: dict[int, Tensor] = {}
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    for name, old in tensors:
        if id(old) not in made:  # Tied tensors stay tied.
            new = torch.empty_like(old, device=device) if old.is_meta else old.to(device)
            made[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, made[id(old)])
    FourBitWeights(spec.name, model, shards_of(model), spec.trust_remote_code).restore()
    with suppress(OSError):  # Not every model has one.
        model.generation_config = GenerationConfig.from_pretrained(spec.name)
    release_freed_memory()
    return model


def load_dequantised(spec: ModelSpec, device: torch.device) -> PreTrainedModel:
    """A plain model, whose weights are the values that a 4-bit, FP8 or MXFP4 one computes with. Others load as ever."""
    dtype, method = getattr(torch, spec.dtype), spec.stored_quantisation.get("quant_method")
    if spec.four_bit_kind:
        model = load_four_bit(spec, device)
        for name, layer in four_bit_layers(model).items():
            model.set_submodule(name, layer.dequantised())
    elif method in DEQUANTISED_METHODS:
        settings = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}[method](dequantize=True)
        model = load_model(spec.name, dtype, device, spec.trust_remote_code, quantization_config=settings)
        forget_dequantising(model)
    else:
        return load_model(spec.name, dtype, device, spec.trust_remote_code)
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop("quantization_config", None)
    return model


class FourBitWeights(StoredWeights):
    """A model's files, beside live tensors of which some belong to 4-bit layers. Those are whole, never shards."""

    def __init__(
        self, model_name: str, model: PreTrainedModel, parts: Mapping[str, Part], trust_remote_code: bool = False
    ) -> None:
        rest = dict(parts)
        self._layers = {
            name: (layer, rest.pop(f"{name}.weight")[0], rest.pop(f"{name}.scales")[0])
            for name, layer in four_bit_layers(model).items()
            if f"{name}.weight" in parts
        }
        self._layer_files = _LayerFiles(model_name, model)
        super().__init__(model_name, model, rest, trust_remote_code)

    def _chunks(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        yield from super()._chunks()
        for name, (layer, weight, scales) in self._layers.items():
            for stored_weight, stored_scales in self._layer_files.read(name, layer, weight.device):
                yield f"{name}.weight", weight[: len(stored_weight)], stored_weight
                yield f"{name}.scales", scales[: len(stored_scales)], stored_scales
                weight, scales = weight[len(stored_weight) :], scales[len(stored_scales) :]


class _LayerFiles:
    """Finds the weights of linear layers in a model's files, and reads them as packed bytes and scales."""

    def __init__(self, model_name: str, model: PreTrainedModel) -> None:
        self._model_name = model_name
        self._paths: dict[str, Path] = {}
        try:
            for path in weight_files(model_name):
                with safe_open(path, "pt") as file:
                    self._paths |= dict.fromkeys(file.keys(), path)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot load '{model_name}' ({error})", "give a whole model", code="model_unloadable"
            ) from None
        if not self._paths:
            raise _unsupported(model_name, "it has no safetensors files")
        self._packed = {key.rpartition(".")[0] for key in self._paths if key.endswith((".absmax", ".quant_map"))}
        # A loader may rename a tensor, so each weight is followed to the name under which it is stored.
        weights = {name: each for name, each in model.named_parameters() if name.endswith(".weight")}
        renamed = {id(each): key for key, each in in_stored_form(model, dict(weights)).items()}
        self._keys = {
            name.removesuffix(".weight"): key
            for name, weight in weights.items()
            for key in (name.removeprefix(f"{model.base_model_prefix}."), renamed.get(id(weight)), name)
            if key in self._paths or key in self._packed
        }

    def holds_packed(self, name: str) -> bool:
        return self._keys.get(name) in self._packed

    def read(self, name: str, layer: FourBitLinear, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """The layer's packed bytes with their scales, from first to last, in one or more runs."""
        if self._keys.get(name) not in self._paths:
            raise UserError(
                f"The files of '{self._model_name}' lack {name}.weight",
                "give a whole causal language model",
                code="model_incomplete",
            )
        stored, shape = self._tensor(self._keys[name]), (layer.out_features, layer.in_features)
        if self.holds_packed(name):
            packed, scales = stored.view(torch.uint8).reshape(-1, 1), self._scales(name, layer)
            if (packed.shape, scales.shape) == (layer.weight.shape, layer.scales.shape):
                return iter([(packed, scales)])
        elif stored.shape == shape and stored.is_floating_point():
            return quantised_chunks(stored, device)
        raise self._unfit(name, f"is no weight of shape {shape}")

    def _scales(self, name: str, layer: FourBitLinear) -> Tensor:
        """In float32. Double quantisation stores them in 8 bits, around their mean."""
        from bitsandbytes.functional import QuantState, dequantize_blockwise

        prefix = f"{self._keys[name]}."
        try:
            parts = {key: self._tensor(key) for key in self._paths if key.startswith(prefix)}
            state = QuantState.from_dict(parts, torch.device("cpu"))
        except (KeyError, ValueError, AssertionError) as error:
            raise self._unfit(name, f"has no whole quantisation state ({error!r:.100})") from None
        if (state.quant_type, state.blocksize) != (layer.kind, BLOCK_SIZE):
            found = f"{state.quant_type} in blocks of {state.blocksize}"
            raise _unsupported(self._model_name, f"{name} is {found}, not {layer.kind} in blocks of {BLOCK_SIZE}")
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        return scales.float()

    def _tensor(self, key: str) -> Tensor:
        with safe_open(self._paths[key], "pt") as file:
            return file.get_tensor(key)

    def _unfit(self, name: str, fault: str) -> UserError:
        cause = f"In the files of '{self._model_name}', {name} {fault}"
        return UserError(cause, "give a whole model, with its own config.json", code="model_unloadable")


def _unsupported(model_name: str, why: str) -> Unsupported:
    return Unsupported(
        f"'{model_name}' cannot be held in 4 bits, as {why}",
        "train its 16-bit checkpoint, without --load-in-4bit",
        code="four_bit_unsupported",
    )
