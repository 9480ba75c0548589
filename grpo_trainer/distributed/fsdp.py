"""A model whose parameters are DTensors under FSDP2. Each function also takes plain tensors, or a plain model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard
from transformers import GradientCheckpointingLayer, PreTrainedModel

from grpo_trainer.distributed.ranks import Ranks


def shard(model: PreTrainedModel, ranks: Ranks, given: Mapping[str, tuple[int, Tensor]]) -> None:
    """Give a weightless model its shards: the `given` ones, each with the axis that it is cut along, or empty ones."""
    axes = {id(each): given[name][0] for name, each in model.named_parameters() if name in given}
    options: dict[str, Any] = {
        "mesh": ranks.mesh,
        "mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False),
        "shard_placement_fn": lambda parameter: Shard(axes.get(id(parameter), 0)),
    }
    # A vision tower goes with the root, since the ranks call it for different numbers of images.
    language = model if model.config.get_text_config() is model.config else model.get_decoder()
    layers = [each for each in language.modules() if isinstance(each, GradientCheckpointingLayer)]
    for module in (*layers, model):
        # The root holds the embedding and the head, which the chunks of logits need again in the backward pass.
        sharded = fully_shard(module, reshard_after_forward=module is not model, **options)
        sharded.set_gradient_divide_factor(1.0)  # The loss already has the whole step's denominator.
        sharded.set_force_sum_reduction_for_comms(True)
    made: dict[int, nn.Parameter] = {}
    for name, meta in list(model.named_parameters(remove_duplicate=False)):
        if id(meta) not in made:
            own = given[name][1] if name in given else torch.empty_like(local(meta), device=ranks.device)
            made[id(meta)] = nn.Parameter(placed_like(meta, own))
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, made[id(meta)])
    model.load_state_dict({}, strict=False)  # Its hooks make FSDP adopt the new parameters.
    model.call_gathered = MethodType(lambda _, function, *arguments: function(*arguments), model)
    register_fsdp_forward_method(model, "call_gathered")


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def full_tensor(tensor: Tensor) -> Tensor:
    """All-gather a sharded tensor. Every rank must ask for it."""
    detached = tensor.detach()
    return detached.full_tensor() if isinstance(detached, DTensor) else detached


def placed_like(tensor: Tensor, own: Tensor) -> Tensor:
    """`own`, as this rank's part of a tensor that is cut like `tensor`."""
    if not isinstance(tensor, DTensor):
        return own
    if own.device.type == tensor.device_mesh.device_type:
        return DTensor.from_local(
            own, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
        )
    return DTensor(own, tensor._spec, requires_grad=False)  # Offloaded, where from_local would move it to the GPU.


def shard_offset(tensor: Tensor) -> tuple[int, ...]:
    """Where in the whole tensor this rank's part begins."""
    return tuple(tensor.__create_chunk_list__()[0].offsets) if isinstance(tensor, DTensor) else (0,) * tensor.ndim


@contextmanager
def gathering(model: PreTrainedModel) -> Iterator[Callable[..., Any]]:
    """Yields a way to call a function that uses the model's parts. Call backward inside."""
    root = base_of(model)
    if not isinstance(root, FSDPModule):
        yield lambda function, *arguments: function(*arguments)
        return
    try:
        yield root.call_gathered  # type: ignore[attr-defined]
    except Exception:
        getattr(root, "reset_iter_state", lambda: None)()  # From torch 2.13.
        raise
    finally:
        root.reshard()  # A gathered copy would not see the next update.


def base_of(model: PreTrainedModel) -> PreTrainedModel:
    """The model inside peft's wrapper, adapter included."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
