"""The experts' weights in a vLLM worker, which holds each layer's in stacks of its own. It does not import vLLM."""

import math
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from grpo_trainer.model.loading import layer_number

_VLLM_KINDS = {
    "gate_up_proj": "w13_weight",
    "up_proj": "w13_weight",
    "down_proj": "w2_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj_bias": "w2_bias",
}
PLAIN_KERNELS = {"TRITON"}
"""vLLM's kernels that read the experts as they were loaded. The others shuffle them first."""


def expert_layers(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if "w2_weight" in dict(each.named_parameters(recurse=False))]


def are_plain(model: nn.Module) -> bool:
    """True if no kernel has shuffled the experts' elements, so that a write in place would be right."""
    kernels = [getattr(each.quant_method, "unquantized_backend", None) for each in expert_layers(model)]
    return all(getattr(each, "name", None) in PLAIN_KERNELS for each in kernels)


def expert_views(
    held: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], workers: int, rank: int = 0
) -> dict[str, Tensor]:
    """This worker's part of each stack of experts, under transformers' name for the stack.

    A kernel may have reordered each expert's elements, and then a view is good for a checksum only. A stack that vLLM
    has padded is left out, as the padding may hold anything.
    """
    stacks: dict[tuple[int | None, str], Tensor] = {}
    for name, tensor in held.items():  # A later name may be an alias, in a list that numbers the layers afresh.
        stacks.setdefault((layer_number(name), name.rpartition(".")[2]), tensor)
    views = {}
    for name, shape in shapes.items():
        parent, _, kind = name.rpartition(".")
        stack = stacks.get((layer_number(name), _VLLM_KINDS.get(kind, ""))) if parent.endswith(".experts") else None
        if stack is None:
            continue
        # The workers' outputs are summed, so the first has all of the last bias, and the others have zeros.
        whole_bias = kind == "down_proj_bias" and rank == 0 and stack.shape == shape
        if whole_bias or stack.numel() * workers == math.prod(shape):
            views[name] = stack
    return views


def one_expert_at_a_time(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Cut each stack into its experts: `experts.down_proj` becomes `experts.0.down_proj`, and so on."""
    for name, tensor in tensors:
        parent, _, kind = name.rpartition(".")
        if parent.endswith(".experts"):
            yield from ((f"{parent}.{number}.{kind}", each) for number, each in enumerate(tensor))
        else:
            yield name, tensor
