"""Finds the experts' weights in a vLLM worker, so that an update to them is checked as the engine holds them."""

import math
from collections.abc import Mapping

from torch import Tensor

from grpo_trainer.model.loading import layer_number

_VLLM_KINDS = {"gate_up_proj": "w13_weight", "up_proj": "w13_weight", "down_proj": "w2_weight"}


def expert_views(held: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], workers: int) -> dict[str, Tensor]:
    """This worker's part of each stack of experts, under transformers' name for the stack.

    A kernel may have reordered the elements, so a view is good for a checksum only. A stack that vLLM has padded is
    left out, as the padding may hold anything.
    """
    stacks = {(layer_number(name), name.rpartition(".")[2]): tensor for name, tensor in held.items()}
    views = {}
    for name, shape in shapes.items():
        parent, _, kind = name.rpartition(".")
        if parent.endswith(".experts") and kind in _VLLM_KINDS:
            stack = stacks.get((layer_number(name), _VLLM_KINDS[kind]))
            if stack is not None and stack.numel() * workers == math.prod(shape):
                views[name] = stack
    return views
