"""Reads vLLM's fused and padded parameters as the tensors of a checkpoint, without a copy."""

from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


def checkpoint_views(model: nn.Module) -> dict[str, Tensor]:
    """This worker's part of every parameter. The cuts come from the live layers, so no head size is guessed."""
    packed: dict[str, list[str]] = getattr(model, "packed_modules_mapping", {})
    views = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, kind = name.rpartition(".")
        layer = model.get_submodule(path)
        parent, _, layer_name = path.removesuffix(".base_layer").rpartition(".")
        tensor = parameter.data
        if isinstance(layer, VocabParallelEmbedding):
            tensor = tensor[: layer.shard_indices.num_org_elements]

        parts = packed.get(layer_name, [layer_name])
        sizes = getattr(layer, "output_partition_sizes", []) if len(parts) > 1 else []
        if len(parts) > 1 and (len(sizes) != len(parts) or sum(sizes) != len(tensor)):
            parts, sizes = [layer_name], []  # No plain stack, so it keeps a name that no checkpoint has.
        for part, view in zip(parts, tensor.split(sizes) if sizes else [tensor], strict=True):
            views[".".join(filter(None, (parent, part, kind)))] = view
    return views
