"""Reads SGLang's fused and padded parameters as the tensors of a checkpoint, without a copy."""

from collections.abc import Container

from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from torch import Tensor, nn

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_EXPERTS = {"w13_weight": "gate_up_proj", "w2_weight": "down_proj"}


def checkpoint_views(model: nn.Module, names: Container[str]) -> dict[str, Tensor]:
    """This worker's part of each of the named tensors that it can find. The cuts come from the live layers."""
    views = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, kind = name.rpartition(".")
        layer = model.get_submodule(path)
        if hasattr(layer, "base_layer"):  # A LoRA wrapper repeats the parameters of the layer within.
            continue
        path, tensor = path.removesuffix(".base_layer"), parameter.data
        if isinstance(layer, VocabParallelEmbedding):
            tensor = tensor[: layer.shard_indices.num_org_elements]
        views[f"{path}.{_EXPERTS.get(kind, kind)}"] = tensor

        parent, _, layer_name = path.rpartition(".")
        parts, sizes = FUSED.get(layer_name, ()), getattr(layer, "output_partition_sizes", ())
        if len(parts) == len(sizes) > 0 and sum(sizes) == len(tensor):
            views |= {f"{parent}.{part}.{kind}": view for part, view in zip(parts, tensor.split(sizes), strict=True)}
    return {name: view for name, view in views.items() if name in names}
