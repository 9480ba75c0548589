"""Finds each of the trainer's tensors in a vLLM worker's model, through vLLM's own mapping of names."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.utils import get_packed_modules_mapping

from grpo_trainer.bridge.common.shared_memory import is_shard_of
from grpo_trainer.model.loading import MetaModel
from grpo_trainer.wire.transfers import adapter_key
from vllm_patching.experts import expert_views
from vllm_patching.four_bit import is_packed, packed_parts


class Layout:
    """One worker's model beside the trainer's. It keeps only names, since sharing moves the tensors."""

    def __init__(self, model: nn.Module, meta: MetaModel, workers: int, rank: int) -> None:
        self._model, self._meta, self._workers, self._rank = model, meta, workers, rank
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self._rename = mapper.get_rename_mapper().map_name if mapper else lambda name: name
        self._vllm_names = {name: self._rename(key) for name, key in meta.stored_names.items()}
        self._rows = {self._vllm_names[name]: shape[0] for name, shape in meta.shapes.items() if shape}
        self._packed: dict[str, list[str]] = get_packed_modules_mapping(model)

    def views(self) -> dict[str, Tensor]:
        """This worker's part of each of the trainer's tensors that it holds, under the trainer's name."""
        held = self._parts(chain(self._model.named_buffers(remove_duplicate=False), self._parameters()))
        views = {name: held[theirs] for name, theirs in self._vllm_names.items() if theirs in held}
        return views | expert_views(held, self._meta.shapes, self._workers, self._rank)

    def unmatched(self) -> list[str]:
        """vLLM's names for those parts of its language model's weights that are none of the trainer's tensors."""
        matched = {view.data_ptr() for view in self.views().values()}
        first_names: dict[int, str] = {}
        for name, view in self._parts(self.language_weights().items()).items():
            first_names.setdefault(view.data_ptr(), name)
        return [name for address, name in first_names.items() if address not in matched]

    def language_weights(self) -> dict[str, Tensor]:
        """The parameters that a load must fill: neither a tower's, nor those that attention derives from others."""
        towers = tuple(f"{name}." for name in getattr(self._model, "_tower_model_names", ()))
        attention = [each for each in self._model.modules() if hasattr(each, "impl")]
        derived = {id(each) for layer in attention for each in layer.parameters(recurse=False)}
        return {
            name: each for name, each in self._parameters() if not name.startswith(towers) and id(each) not in derived
        }

    def stacks_unevenly(self) -> bool:
        """True if a tensor of the trainer's is several of vLLM's end to end, each of which the workers cut apart."""
        for name, layer in self._model.named_modules():
            kind = name.removesuffix(".base_layer").rpartition(".")[2]
            if len(getattr(layer, "output_partition_sizes", ())) > len(self._packed.get(kind, [kind])):
                return True
        return False

    def transposed(self) -> list[str]:
        """The trainer's tensors of which this worker's part is no slice, as with GPT-2's and gpt-oss's matrices."""
        views, shapes = self.views(), self._meta.shapes
        return [name for name in shapes if name in views and not is_shard_of(shapes[name], tuple(views[name].shape))]

    def adapter_keys(self) -> dict[str, tuple[str, str]]:
        """For each layer in vLLM's words, the keys of its two matrices in the trainer's adapter."""
        layers = [name.removesuffix(".weight") for name in self._meta.shapes if name.endswith(".weight")]
        return {
            self._rename(f"{layer}.lora_A.weight").removesuffix(".lora_A.weight"): (
                adapter_key(layer, "A"),
                adapter_key(layer, "B"),
            )
            for layer in layers
        }

    def _parameters(self) -> Iterable[tuple[str, Tensor]]:
        return self._model.named_parameters(remove_duplicate=False)

    def _parts(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """The tensors without padding, and fused ones cut apart. The cuts come from the live layers."""
        views: dict[str, Tensor] = {}
        for name, parameter in tensors:
            path, _, kind = name.rpartition(".")
            layer, tensor = self._model.get_submodule(path), parameter.data
            parent, _, layer_name = without_lora_wrappers(f"{path}.")[:-1].rpartition(".")
            parts = [".".join(filter(None, (parent, part))) for part in self._packed.get(layer_name, [layer_name])]
            whole = ".".join(filter(None, (parent, layer_name, kind)))
            if is_packed(parameter):
                layers = list(packed_parts(parameter))
                for part, pieces in zip(parts if len(layers) > 1 else [f"{parent}.{layer_name}"], layers, strict=False):
                    views |= {f"{part}.{kind}": each for kind, each in pieces.items()}
            elif isinstance(layer, VocabParallelEmbedding):
                views[whole] = tensor[: layer.shard_indices.num_org_elements]
            else:
                names = [f"{part}.{kind}" for part in parts]
                sizes = _part_sizes(layer, names, self._rows) if len(parts) > 1 else []
                cuts = sizes and sum(sizes) == len(tensor)
                views |= dict(zip(names, tensor.split(sizes), strict=True)) if cuts else {whole: tensor}
        return views


def without_lora_wrappers(name: str) -> str:
    """With LoRA enabled, vLLM puts a wrapper around each layer."""
    return name.replace(".base_layer.", ".")


def _part_sizes(layer: Any, names: Sequence[str], rows: Mapping[str, int]) -> list[int]:
    """This worker's rows of each part of a fused layer. One part may span several of vLLM's, as in_proj_qkv does."""
    sizes: list[int] = list(getattr(layer, "output_partition_sizes", []))
    if len(sizes) == len(names):
        return sizes
    ends = [0, *accumulate(getattr(layer, "output_sizes", []))]
    wanted = [0, *accumulate(rows.get(name, -1) for name in names)]
    if not set(wanted) <= set(ends):
        return []
    return [sum(sizes[ends.index(start) : ends.index(end)]) for start, end in pairwise(wanted)]
